// The softmax, in base 2.
#pragma once

#include "../../runtime/cpu/simd/exp2.h"
#include "tasks.h"

namespace pk::PK_ISA {

constexpr double kLog2E = 1.4426950408889634;
constexpr float kHidden = -__builtin_inff();
// Finite, so that a hidden logit less the peak is a number.
constexpr float kNoPeak = -__FLT_MAX__;

// 2^t for t up to about 0. NaN stays NaN, which `split_exp2` does not promise.
template <bool kFor16Bits = false>
PK_INLINE F32 weight_of(F32 t) {
  constexpr float kRounder = 0x1.8p23f + 127;
  const F32 held = max(splat(-127), t), rounded = held + kRounder;
  return exp2_of_fraction<kFor16Bits>(held - (rounded - kRounder), 1) * F32(U32(rounded) << 23);
}

// Writes a row's results from its weighted sum of values, which it changes.
inline void finish_row(const Task& task, int64_t row, float* sums, float peak, float total) {
  const int64_t size = task.a.q.shape[3];
  if (has(task.a.lse)) task.lse(row) = peak / kLog2E + __builtin_logf(total);
  if (total == 0) return zero_row(task.row_in(task.a.out, row), size);
  const float inverse = 1 / total;
  for (int d = 0; d < size; d += kLanes) store(sums + d, load(sums + d) * inverse);
  write_row(task.row_in(task.a.out, row), sums, size);
}

}  // namespace pk::PK_ISA
