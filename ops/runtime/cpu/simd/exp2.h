// 2^t in two steps, so that a caller can fold its own factors into them.
#pragma once

#include "simd.h"

namespace pk::PK_ISA {

// 2^t = whole_power * 2^fraction.
struct Exp2 {
  F32 whole_power;
  F32 fraction;  // within [-1/2, 1/2]
};

PK_INLINE Exp2 split_exp2(F32 t) {
  // Adding this rounds to an integer, and leaves the exponent field of 2^integer in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  // At these limits 2^integer is exactly zero and infinity.
  const F32 clamped = clamp(t, splat(-127), splat(128));
  const F32 rounded = clamped + kRounder;
  return {F32(U32(rounded) << 23), clamped - (rounded - kRounder)};
}

// factor * 2^fraction, for a constant factor.
template <bool kFor16Bits>
PK_INLINE F32 exp2_of_fraction(F32 fraction, float factor) {
  // Minimax fits, good to 3e-6 and 1e-7.
  constexpr float kQuartic[] = {0.00958285322f, 0.0559064262f, 0.240240986f, 0.693124193f, 1};
  constexpr float kQuintic[] = {0.00132647272f, 0.00967151281f, 0.0555073374f,
                                0.240222421f,   0.693146978f,   1};
  constexpr int kDegree = kFor16Bits ? 4 : 5;
  const float* coefficient = kDegree == 4 ? kQuartic : kQuintic;
  F32 power = splat(coefficient[0] * factor);
  PK_UNROLL for (int term = 1; term <= kDegree; ++term) {
    power = fma(power, fraction, splat(coefficient[term] * factor));
  }
  return power;
}

// exp(x) for x <= 0.
PK_INLINE F32 exp_of_negative(F32 x) {
  const Exp2 parts = split_exp2(x * 1.44269504f);
  return x == x ? exp2_of_fraction<false>(parts.fraction, 1) * parts.whole_power : x;
}

}  // namespace pk::PK_ISA
