// AVX-512 F, BW, DQ and VL, with or without the BF16 extension.
#pragma once

// GCC 12 warns about the undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define PK_LANES 16
#include "vectors.h"

namespace pk::PK_ISA {

// Sixteen sums cover the six-cycle latency of two dot-product pipes. Two vectors, not four, keep a
// state panel in L1.
constexpr int kTileRows = 8;
constexpr int kTileVectors = 2;

PK_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

PK_INLINE F32 clamp(F32 v, F32 least, F32 most) {
  return _mm512_min_ps(_mm512_max_ps(v, least), most);
}

PK_INLINE F32 pick(Pair from, I32 lanes) {
  return _mm512_permutex2var_ps(from.first, __m512i(lanes), from.second);
}

PK_INLINE float sum(F32 v) {
  PK_UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    v += _mm512_permutexvar_ps(__m512i(lane_numbers() ^ distance), v);
  }
  return v[0];
}

PK_INLINE Pair zip(Pair p) {
  const I32 lanes = (lane_numbers() >> 1) + (lane_numbers() & 1) * kLanes;
  return {pick(p, lanes), pick(p, lanes + kLanes / 2)};
}

PK_INLINE Pair unzip(Pair p) {
  return {pick(p, lane_numbers() * 2), pick(p, lane_numbers() * 2 + 1)};
}

#ifdef PK_ISA_avx512bf16
#define PK_HAS_BF16_DOT

PK_INLINE U32 pack_bf16(Pair even_odd) {
  const __m512i halves = __m512i(_mm512_cvtne2ps_pbh(even_odd.second, even_odd.first));
  const I32 interleaved = lane_numbers() | (lane_numbers() + kLanes) << 16;
  return U32(_mm512_permutexvar_epi16(__m512i(interleaved), halves));
}

// c plus, in each lane, the dot product of a's and b's two bf16 values.
PK_INLINE F32 dot_bf16(U32 a, U32 b, F32 c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
}
#else
PK_INLINE U32 pack_bf16(Pair even_odd) { return round_to_bf16_pairs(even_odd); }
#endif

PK_INLINE F32 load_f16(const F16* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

PK_INLINE void store_f16(F16* to, F32 value) {
  store(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

PK_INLINE void stream(void* to, F32 value) { _mm512_stream_ps(static_cast<float*>(to), value); }
PK_INLINE void finish_streaming() { _mm_sfence(); }

}  // namespace pk::PK_ISA
