// How a kernel lays out its scratch memory and takes its share of a call.
#pragma once

#include "kernel.h"
#include "simd/simd.h"

namespace pk::PK_ISA {

// Cuts cache-line-aligned arrays from a worker's scratch. With a null base it only measures.
class Arena {
 public:
  explicit Arena(char* base) : base_(base) {}

  template <class T = float>
  T* take(int64_t count = 1) {
    const int64_t at = used_;
    used_ += round_up(count * sizeof(T), kCacheLine);
    return base_ ? reinterpret_cast<T*>(base_ + at) : nullptr;
  }

  int64_t used() const { return used_; }

 private:
  char* base_;
  int64_t used_ = 0;
};

// The Kernel that runs a Job: a class built from the arguments and an Arena, with most_workers()
// and run(worker).
template <class Job, class Args>
constexpr Kernel<Args> kernel_of(bool flush_subnormals) {
  return {[](const Args& args) {
            Arena arena(nullptr);
            const Job job(args, arena);
            return Plan{arena.used(), job.most_workers()};
          },
          [](const Args& args, const Worker& worker) {
            Arena arena(worker.scratch);
            Job(args, arena).run(worker);
          },
          flush_subnormals};
}

// The next task that no worker has. A slow core simply takes fewer.
PK_INLINE int64_t claim_task(const Worker& worker) {
  return __atomic_fetch_add(worker.next_task, 1, __ATOMIC_RELAXED);
}

struct Range {
  int64_t begin;
  int64_t end;
};

// This worker's even part of [0, total).
PK_INLINE Range share_of(int64_t total, const Worker& worker) {
  return {total * worker.index / worker.count, total * (worker.index + 1) / worker.count};
}

}  // namespace pk::PK_ISA
