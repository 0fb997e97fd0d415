// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define PK_LANES 8
#define PK_HAS_SHUFFLES
#include "vectors.h"

namespace pk::PK_ISA {

// Twelve sums, two operands and two broadcasts fill the 16 registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = 2;

PK_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

// For least < 0 < most. Integer minima leave the FMA pipes free.
PK_INLINE F32 clamp(F32 v, F32 least, F32 most) {
  return F32(min(U32(min(I32(v), I32(most))), U32(least)));
}

PK_INLINE float sum(F32 v) {
  __m128 half = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  half = _mm_add_ps(half, _mm_movehl_ps(half, half));
  return half[0] + half[1];
}

PK_INLINE Pair swap_inner_halves(F32 a, F32 b) {
  return {_mm256_permute2f128_ps(a, b, 0x20), _mm256_permute2f128_ps(a, b, 0x31)};
}

PK_INLINE Pair zip_within_halves(F32 a, F32 b) {
  return {_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)};
}

PK_INLINE Pair zip(Pair p) {
  const Pair zipped = zip_within_halves(p.first, p.second);
  return swap_inner_halves(zipped.first, zipped.second);
}

PK_INLINE Pair unzip(Pair p) {
  const auto [a, b] = swap_inner_halves(p.first, p.second);
  return {_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xdd)};
}

// Half the shuffles of three full zips, because only one round crosses the 128-bit halves.
PK_INLINE void transpose(F32 (&rows)[kLanes]) {
  F32 crossed[2][4];
  PK_UNROLL for (int r = 0; r < 4; ++r) {
    const Pair halves = swap_inner_halves(rows[r], rows[r + 4]);
    crossed[0][r] = halves.first;
    crossed[1][r] = halves.second;
  }
  PK_UNROLL for (int half = 0; half < 2; ++half) {
    const Pair a = zip_within_halves(crossed[half][0], crossed[half][2]);
    const Pair b = zip_within_halves(crossed[half][1], crossed[half][3]);
    const Pair low = zip_within_halves(a.first, b.first);
    const Pair high = zip_within_halves(a.second, b.second);
    rows[4 * half] = low.first;
    rows[4 * half + 1] = low.second;
    rows[4 * half + 2] = high.first;
    rows[4 * half + 3] = high.second;
  }
}

PK_INLINE U32 low_halves(U32 a, U32 b) {
  return U32(_mm256_blend_epi16(__m256i(a), __m256i(b << 16), 0xaa));
}

PK_INLINE U32 high_halves(U32 a, U32 b) {
  return U32(_mm256_blend_epi16(__m256i(a >> 16), __m256i(b), 0xaa));
}

// Rounds all sixteen values at once in 16-bit lanes. Quiet NaNs stay NaN.
PK_INLINE U32 pack_bf16(Pair even_odd) {
  const __m256i kept = __m256i(high_halves(U32(even_odd.first), U32(even_odd.second)));
  const __m256i dropped = __m256i(low_halves(U32(even_odd.first), U32(even_odd.second)));
  // The average's top bit is the carry out of dropped + 0x7fff + (kept & 1).
  const __m256i bias = __m256i((I16(kept) & 1) | 0x7ffe);
  const __m256i carry = _mm256_srli_epi16(_mm256_avg_epu16(dropped, bias), 15);
  // The minimum and the saturation keep a NaN whose payload is all ones from wrapping to zero.
  return U32(_mm256_adds_epu16(_mm256_min_epi16(kept, _mm256_set1_epi16(0x7ffe)), carry));
}

PK_INLINE F32 load_f16(const F16* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

PK_INLINE void store_f16(F16* to, F32 value) {
  store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

PK_INLINE void stream(void* to, F32 value) { _mm256_stream_ps(static_cast<float*>(to), value); }
PK_INLINE void finish_streaming() { _mm_sfence(); }

}  // namespace pk::PK_ISA
