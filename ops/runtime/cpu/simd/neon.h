// Advanced SIMD, which every aarch64 chip has.
#pragma once

#include <arm_neon.h>

#define PK_LANES 4
#include "vectors.h"

namespace pk::PK_ISA {

// Sixteen sums cover the latency of four FMA pipes, with one load for two FMAs.
constexpr int kTileRows = 4;
constexpr int kTileVectors = 4;

PK_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
PK_INLINE F32 clamp(F32 v, F32 least, F32 most) { return vminq_f32(vmaxq_f32(v, least), most); }
PK_INLINE float sum(F32 v) { return vaddvq_f32(v); }

PK_INLINE Pair zip(Pair p) {
  return {vzip1q_f32(p.first, p.second), vzip2q_f32(p.first, p.second)};
}

PK_INLINE Pair unzip(Pair p) {
  return {vuzp1q_f32(p.first, p.second), vuzp2q_f32(p.first, p.second)};
}

PK_INLINE U32 pack_bf16(Pair even_odd) { return round_to_bf16_pairs(even_odd); }
PK_INLINE F32 load_f16(const F16* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
PK_INLINE void store_f16(F16* to, F32 value) { store(to, vcvt_f16_f32(value)); }

// Arm cores stop allocating lines by themselves when whole ones are written.
PK_INLINE void stream(void* to, F32 value) { store(to, value); }
PK_INLINE void finish_streaming() {}

}  // namespace pk::PK_ISA
