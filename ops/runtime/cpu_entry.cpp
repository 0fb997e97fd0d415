// The CPU library's entry points: check the call, pick a level, and run it on the caller's threads.
#include "../conv1d_qkv/validate.h"
#include "../gated_delta/validate.h"
#include "../gated_norm/validate.h"
#include "../transpose_quant/validate.h"
#include "cpu_levels.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace pk {
namespace {

// Rounds to nearest and sets the handling of subnormals for a scope, so that results do not depend
// on the mode that a thread was left in, as by torch.set_flush_denormal.
class FloatMode {
 public:
  explicit FloatMode(bool flush) : saved_(get()) { set(flush ? kDefault | kFlush : kDefault); }
  ~FloatMode() { set(saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kDefault = 0x1f80, kFlush = 0x8040;
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kDefault = 0, kFlush = 1 << 24;
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "prefillkit supports x86-64 and aarch64"
#endif
  uint64_t saved_;
};

template <class Args>
class Call {
 public:
  Call(const Args& args, const pk_context* context, const Kernel<Args>* Level::* kernel)
      : args_(args), context_(read_struct(context)), kernel_(*(level_for(context_).*kernel)) {
    const Plan plan = kernel_.plan(args_);
    const int64_t threads = context_.parallel_for ? context_.threads : 1;
    workers_ = std::max<int64_t>(1, std::min(threads, plan.most_workers));
    scratch_bytes_ = plan.scratch_bytes;
  }

  void report_workspace(int64_t* bytes) const {
    require(bytes, "bytes is null");
    *bytes = workers_ * scratch_bytes_;
  }

  void run() {
    require_workspace(context_, workers_ * scratch_bytes_);
    if (workers_ == 1) {
      run_workers(0, 1, this);
    } else if (context_.parallel_for(0, workers_, 1, run_workers, this) != 0) {
      throw Error{PK_RUNTIME_ERROR, "the thread pool failed"};
    }
  }

 private:
  static void run_workers(int64_t begin, int64_t end, void* closure) {
    Call& call = *static_cast<Call*>(closure);
    const FloatMode mode(call.kernel_.flush_subnormals);
    for (int64_t index = begin; index < end; ++index) {
      char* scratch = static_cast<char*>(call.context_.workspace) + index * call.scratch_bytes_;
      call.kernel_.work(call.args_, Worker{index, call.workers_, scratch, &call.next_task_});
    }
  }

  const Args args_;
  const pk_context context_;
  const Kernel<Args>& kernel_;
  int64_t workers_;
  int64_t scratch_bytes_;
  // On a cache line of its own, because every worker writes it.
  alignas(64) int64_t next_task_ = 0;
};

auto conv(const pk_conv1d_qkv_args* args, const pk_context* context) {
  return Call(validated(args), context, &Level::conv1d_qkv);
}

auto chunk(const pk_gated_delta_args* args, const pk_context* context) {
  return Call(validated(args, DeltaMode::kChunk), context, &Level::gated_delta_chunk);
}

auto update(const pk_gated_delta_args* args, const pk_context* context) {
  return Call(validated(args, DeltaMode::kUpdate), context, &Level::gated_delta_update);
}

auto norm(const pk_gated_norm_args* args, const pk_context* context) {
  return Call(validated(args), context, &Level::gated_norm);
}

auto quant(const pk_transpose_quant_args* args, const pk_context* context) {
  return Call(validated(args), context, &Level::transpose_quant);
}

}  // namespace
}  // namespace pk

#define PK_ENTRY_POINTS(name, Args, call)                                                 \
  int32_t name##_workspace(const Args* args, const pk_context* context, int64_t* bytes) { \
    return pk::guarded([&] { call(args, context).report_workspace(bytes); });             \
  }                                                                                       \
  int32_t name(const Args* args, const pk_context* context) {                             \
    return pk::guarded([&] { call(args, context).run(); });                               \
  }

PK_ENTRY_POINTS(pk_conv1d_qkv, pk_conv1d_qkv_args, pk::conv)
PK_ENTRY_POINTS(pk_gated_delta_chunk, pk_gated_delta_args, pk::chunk)
PK_ENTRY_POINTS(pk_gated_delta_update, pk_gated_delta_args, pk::update)
PK_ENTRY_POINTS(pk_private_gated_norm, pk_gated_norm_args, pk::norm)
PK_ENTRY_POINTS(pk_transpose_quant, pk_transpose_quant_args, pk::quant)
