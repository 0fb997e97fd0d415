// Kernels that multiply bf16 inputs as they are, where the level has dot products for that.
#pragma once

#include "../work.h"
#include "panel_product.h"
#include "rows.h"

namespace pk::PK_ISA {

// Reads `count` values as words, with zeros after them up to a whole vector.
template <class Words>
PK_INLINE void read_words(float* to, Row row, int64_t count) {
  if constexpr (Words::kValues == 1) {
    read_row(to, row, count);
  } else {
    if (count % kPairLanes) store(to + count / kPairLanes * kLanes, F32{});
    copy_row({reinterpret_cast<char*>(to), row.dtype, 1}, row, count);
  }
}

#ifdef PK_HAS_BF16_DOT
// The Kernel of Job<Bf16Words>, whose workers may call multiply_panel.
template <template <class> class Job, class Args>
constexpr Kernel<Args> bf16_kernel_of(bool flush_subnormals) {
  Kernel<Args> kernel = kernel_of<Job<Bf16Words>, Args>(flush_subnormals);
#ifdef PK_ISA_amx
  kernel.work = [](const Args& args, const Worker& worker) {
    const TileScope tiles;
    kernel_of<Job<Bf16Words>, Args>(false).work(args, worker);
  };
#endif
  return kernel;
}
#endif

// The Kernel of Job<Bf16Words> if the level has it and args.q is bf16, or else of Job<Fp32Words>.
template <template <class> class Job, class Args, bool kFlushSubnormals, int kSizeAxis = 2>
constexpr Kernel<Args> kernel_by_words() {
#ifdef PK_HAS_BF16_DOT
  struct Choice {
    static Kernel<Args> of(const Args& args) {
      // In a head of a few values, roundings to bf16 need not average out.
      return args.q.dtype == PK_BFLOAT16 && args.q.shape[kSizeAxis] >= kPairLanes
                 ? bf16_kernel_of<Job, Args>(kFlushSubnormals)
                 : kernel_of<Job<Fp32Words>, Args>(kFlushSubnormals);
    }
  };
  return {[](const Args& args) { return Choice::of(args).plan(args); },
          [](const Args& args, const Worker& worker) { Choice::of(args).work(args, worker); },
          kFlushSubnormals};
#else
  return kernel_of<Job<Fp32Words>, Args>(kFlushSubnormals);
#endif
}

}  // namespace pk::PK_ISA
