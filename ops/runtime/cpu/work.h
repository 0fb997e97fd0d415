// How a kernel lays out its scratch memory and takes its share of a call.
#pragma once

#include "kernel.h"
#include "simd/simd.h"

namespace pk::PK_ISA {

// Cuts cache-line-aligned arrays from a worker's memory. With null bases it only measures.
class Arena {
 public:
  Arena(char* scratch, char* shared) : scratch_{scratch, 0}, shared_{shared, 0} {}

  template <class T = float>
  T* take(int64_t count = 1) {
    return reinterpret_cast<T*>(scratch_.cut(count * sizeof(T)));
  }

  // Every worker gets the same array.
  template <class T = float>
  T* share(int64_t count) {
    return reinterpret_cast<T*>(shared_.cut(count * sizeof(T)));
  }

  // The job is then built and run once for each, and the arrays keep their contents between them.
  void keep_for_phases(int64_t count) { phases_ = count; }

  Plan plan(int64_t most_workers) const {
    return {scratch_.used, most_workers, shared_.used, phases_};
  }

 private:
  struct Region {
    char* base;
    int64_t used;

    char* cut(int64_t bytes) {
      const int64_t at = used;
      used += round_up(bytes, kCacheLine);
      return base ? base + at : nullptr;
    }
  };

  Region scratch_;
  Region shared_;
  int64_t phases_ = 1;
};

// The Kernel that runs a Job: a class built from the arguments and an Arena, with most_workers()
// and run(worker).
template <class Job, class Args>
constexpr Kernel<Args> kernel_of(bool flush_subnormals) {
  return {[](const Args& args) {
            Arena arena(nullptr, nullptr);
            const Job job(args, arena);
            return arena.plan(job.most_workers());
          },
          [](const Args& args, const Worker& worker) {
            Arena arena(worker.scratch, worker.shared);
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
