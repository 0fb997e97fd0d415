// SiLU of an input that is already scaled for a base-2 exponential.
#pragma once

#include "simd.h"

namespace pk::PK_ISA {

// -log2(e). The convolution packs its filters times this, and so saves a multiplication.
constexpr float kSiluScale = -1.44269504f;

// For t = c * kSiluScale, silu(c) = t / (kSiluScale * (1 + 2^t)). t splits into an integer and a
// fraction.
template <bool kFor16Bits>
PK_INLINE F32 silu_of_scaled(F32 t) {
  // Minimax fits of 2^f on [-1/2, 1/2], good to 3e-6 and 1e-7.
  constexpr float kQuartic[] = {0.00958285322f, 0.0559064262f, 0.240240986f, 0.693124193f, 1};
  constexpr float kQuintic[] = {0.00132647272f, 0.00967151281f, 0.0555073374f,
                                0.240222421f,   0.693146978f,   1};
  constexpr int kDegree = kFor16Bits ? 4 : 5;
  const float* coefficient = kDegree == 4 ? kQuartic : kQuintic;
  // Adding this rounds to an integer, and leaves the exponent field of 2^integer in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;

  // At these limits 2^integer is exactly zero and infinity.
  const F32 clamped = clamp(t, splat(-127), splat(128));
  const F32 rounded = clamped + kRounder;
  const F32 fraction = clamped - (rounded - kRounder);
  F32 power = splat(coefficient[0] * kSiluScale);
  PK_UNROLL for (int term = 1; term <= kDegree; ++term) {
    power = fma(power, fraction, splat(coefficient[term] * kSiluScale));
  }
  return t / fma(power, F32(U32(rounded) << 23), splat(kSiluScale));
}

}  // namespace pk::PK_ISA
