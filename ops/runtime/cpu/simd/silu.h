// SiLU of an input that is already scaled for a base-2 exponential.
#pragma once

#include "exp2.h"

namespace pk::PK_ISA {

// -log2(e). The convolution packs its filters times this, and so saves a multiplication.
constexpr float kSiluScale = -1.44269504f;

// For t = c * kSiluScale, silu(c) = t / (kSiluScale * (1 + 2^t)).
template <bool kFor16Bits>
PK_INLINE F32 silu_of_scaled(F32 t) {
  const Exp2 parts = split_exp2(t);
  const F32 power = exp2_of_fraction<kFor16Bits>(parts.fraction, kSiluScale);
  return t / fma(power, parts.whole_power, splat(kSiluScale));
}

}  // namespace pk::PK_ISA
