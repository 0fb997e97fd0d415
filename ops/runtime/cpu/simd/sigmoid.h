// The logistic function, without overflow.
#pragma once

#include "exp2.h"

namespace pk::PK_ISA {

// exp(-|x|), which softplus and the sigmoid can both be had from without overflow.
PK_INLINE F32 exp_of_minus_abs(F32 x) { return exp_of_negative(F32(U32(x) | 0x80000000)); }

PK_INLINE F32 sigmoid(F32 x) {
  const F32 e = exp_of_minus_abs(x);
  return (x >= 0 ? splat(1) : e) / (1 + e);
}

}  // namespace pk::PK_ISA
