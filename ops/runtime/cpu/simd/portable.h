// The baseline level: four lanes in the compiler's own vector extension, and no intrinsics.
#pragma once

#define PK_LANES 4
#include "vectors.h"

namespace pk::PK_ISA {

// Eight sums, two operands and the temporaries of an unfused multiply fit SSE2's 16 registers.
constexpr int kTileRows = 4;
constexpr int kTileVectors = 2;

PK_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }
PK_INLINE F32 clamp(F32 v, F32 least, F32 most) { return min(max(v, least), most); }
PK_INLINE float sum(F32 v) { return (v[0] + v[2]) + (v[1] + v[3]); }

PK_INLINE Pair zip(Pair p) {
  const F32 a = p.first, b = p.second;
  return {F32{a[0], b[0], a[1], b[1]}, F32{a[2], b[2], a[3], b[3]}};
}

PK_INLINE Pair unzip(Pair p) {
  const F32 a = p.first, b = p.second;
  return {F32{a[0], a[2], b[0], b[2]}, F32{a[1], a[3], b[1], b[3]}};
}

PK_INLINE U32 pack_bf16(Pair even_odd) { return round_to_bf16_pairs(even_odd); }

using U16x4 = uint16_t __attribute__((vector_size(8)));

// Neither conversion passes through an fp32 subnormal, so both work while those are flushed.
PK_INLINE F32 load_f16(const F16* from) {
  const U32 half = __builtin_convertvector(load<U16x4>(from), U32);
  const I32 magnitude = I32(half & 0x7fff);
  const I32 rebias = magnitude >= 0x7c00 ? I32{} + (224 << 23) : I32{} + (112 << 23);
  const F32 subnormal = __builtin_convertvector(magnitude, F32) * 0x1p-24f;
  const I32 bits = magnitude < 0x400 ? I32(subnormal) : (magnitude << 13) + rebias;
  return F32(U32(bits) | (half & 0x8000) << 16);
}

PK_INLINE void store_f16(F16* to, F32 value) {
  const U32 magnitude = U32(value) & 0x7fffffff;
  const U32 normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding 0.5 rounds to multiples of 2^-24, and leaves their count in the low bits.
  const U32 subnormal = U32(F32(magnitude) + 0.5f) & 0xffff;
  U32 half = I32(magnitude) < (113 << 23) ? subnormal : normal;
  half = I32(magnitude) >= (143 << 23) ? U32{} + 0x7c00 : half;
  half = value == value ? half : U32{} + 0x7e00;
  store(to, __builtin_convertvector(half | (U32(value) >> 16 & 0x8000), U16x4));
}

PK_INLINE void stream(void* to, F32 value) { store(to, value); }
PK_INLINE void finish_streaming() {}

}  // namespace pk::PK_ISA
