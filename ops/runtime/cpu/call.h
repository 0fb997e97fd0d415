// The host side of every CPU call: pick a level, and run its kernel on the caller's threads.
#pragma once

#include "../entry.h"
#include "float_mode.h"
#include "kernel.h"
#include "levels.h"

// Defines the entry points `entry`, over the kernels that an operator's sources define as `name`,
// one for each level. The rest is an expression that checks `args`, and any check on index values.
#define PK_CPU_ENTRY_POINTS(entry, Args, name, ...)                                       \
  PK_OPTIONAL_KERNEL(amx, name, Args)                                                     \
  PK_CPU_LEVELS(PK_DECLARE_KERNEL, name, Args)                                            \
  constexpr pk::cpu::Kernels<Args> name = {PK_CPU_LEVELS(PK_KERNEL_ADDRESS, name, Args)}; \
  PK_ENTRY_POINTS(entry, Args, pk::cpu::Call(name, context, __VA_ARGS__))
#define PK_DECLARE_KERNEL(isa, name, Args) \
  namespace pk::isa {                      \
  extern const Kernel<Args> name;          \
  }
// Its address is null if no source defines it.
#define PK_OPTIONAL_KERNEL(isa, name, Args)                                   \
  namespace pk::isa {                                                         \
  extern const Kernel<Args> name __attribute__((weak, visibility("hidden"))); \
  }
#define PK_KERNEL_ADDRESS(isa, name, Args) &pk::isa::name,

namespace pk::cpu {

template <class Args>
struct Kernels {
  const Kernel<Args>* at_level[kBuiltLevels];

  const Kernel<Args>& at(const Level& level) const {
    return *at_level[at_level[level.index] ? level.index : level_without_tiles().index];
  }
};

template <class Args>
class Call {
 public:
  using IndexCheck = void (*)(const Args&);

  // A caller that trusts its indices skips the first check, and never the second.
  Call(const Kernels<Args>& kernels, const pk_context* context, const Args& args,
       IndexCheck check_indices = nullptr, IndexCheck check_always = nullptr)
      : args_(args),
        check_indices_(check_indices),
        check_always_(check_always),
        context_(read_struct(context)),
        kernel_(kernels.at(level_for(context_))) {
    const Plan plan = kernel_.plan(args_);
    const int64_t threads = context_.parallel_for ? context_.threads : 1;
    workers_ = std::max<int64_t>(1, std::min(threads, plan.most_workers));
    scratch_bytes_ = plan.scratch_bytes;
    shared_bytes_ = plan.shared_bytes;
    phases_ = plan.phases;
  }

  int64_t workspace_bytes() const { return shared_bytes_ + workers_ * scratch_bytes_; }

  void run() {
    require_workspace(context_, workspace_bytes());
    if (check_indices_ && checks_indices(context_)) check_indices_(args_);
    if (check_always_) check_always_(args_);
    for (phase_ = 0; phase_ < phases_; ++phase_) {
      next_task_ = 0;
      if (workers_ == 1) {
        run_workers(0, 1, this);
      } else if (context_.parallel_for(0, workers_, 1, run_workers, this) != 0) {
        throw Error{PK_RUNTIME_ERROR, "the thread pool failed"};
      }
    }
  }

 private:
  static void run_workers(int64_t begin, int64_t end, void* closure) {
    Call& call = *static_cast<Call*>(closure);
    const FloatMode mode(call.kernel_.flush_subnormals);
    char* shared = static_cast<char*>(call.context_.workspace);
    for (int64_t index = begin; index < end; ++index) {
      char* scratch = shared + call.shared_bytes_ + index * call.scratch_bytes_;
      call.kernel_.work(call.args_,
                        {index, call.workers_, scratch, shared, &call.next_task_, call.phase_});
    }
  }

  const Args args_;
  const IndexCheck check_indices_;
  const IndexCheck check_always_;
  const pk_context context_;
  const Kernel<Args>& kernel_;
  int64_t workers_;
  int64_t scratch_bytes_;
  int64_t shared_bytes_;
  int64_t phases_;
  int64_t phase_ = 0;
  // On a cache line of its own, because every worker writes it.
  alignas(64) int64_t next_task_ = 0;
};

}  // namespace pk::cpu
