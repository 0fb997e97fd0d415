// Widening E2M1, E4M3 and E8M0 in registers.
//
// A block is eight vectors of weights. They come out in the order that is cheapest to decode, and x
// is given the same order by a few rounds of unzipping.
#pragma once

#include "../../runtime/cpu/simd/simd.h"

namespace pk::PK_ISA {

constexpr int kBlockVectors = 8;

// Each round puts a block's even values before its odd ones.
template <int kRounds>
PK_INLINE void unzip_block(float* block) {
  PK_UNROLL for (int round = 0; round < kRounds; ++round) {
    Pair parts[kBlockVectors / 2];
    PK_UNROLL for (int i = 0; i < kBlockVectors / 2; ++i) {
      parts[i] = unzip(load_halves(block + i * kPairLanes));
    }
    PK_UNROLL for (int i = 0; i < kBlockVectors / 2; ++i) {
      store(block + i * kLanes, parts[i].first);
      store(block + (i + kBlockVectors / 2) * kLanes, parts[i].second);
    }
  }
}

// The value of each lane's lowest nibble.
PK_INLINE F32 e2m1(U32 nibbles) {
#if PK_LANES == 16
  constexpr F32 kValues = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
  return _mm512_permutexvar_ps(__m512i(nibbles), kValues);
#elif PK_LANES == 8
  // The whole nibble is shifted up to give the sign, and the table cancels its other three bits.
  const U32 table = U32(F32{0, .5, 1, 1.5, 2, 3, 4, 6}) ^ U32(lane_numbers()) << 28;
  return F32(U32(_mm256_permutevar8x32_ps(F32(table), __m256i(nibbles))) ^ nibbles << 28);
#else
  // Read as normal numbers, the two subnormals come out as 0.5 and 0.75.
  const F32 normal = F32(((nibbles & 7) << 22) + (126 << 23));
  return F32(U32(min(normal, normal + normal - 1)) | (nibbles & 8) << 28);
#endif
}

struct Fp4 {
  static constexpr int kBits = 4, kScaleRows = 1, kScaleColumns = 32, kRounds = 3;

  // Vector j holds nibble j of each 32-bit word.
  template <class Body>
  static PK_INLINE void decode(const uint8_t* block, Body body) {
    const U32 words = load<U32>(block);
    PK_UNROLL for (int j = 0; j < kBlockVectors; ++j) body(j, e2m1(words >> 4 * j));
  }

  // So four adjacent lanes share a scale, in every vector.
  static PK_INLINE F32 lane_scales(const float* scales) {
#if PK_LANES == 16
    return _mm512_permutexvar_ps(__m512i(lane_numbers() >> 2), load(scales));
#elif PK_LANES == 8
    return _mm256_permutevar8x32_ps(load(scales), __m256i(lane_numbers() >> 2));
#else
    return splat(*scales);
#endif
  }
};

struct Fp8 {
  static constexpr int kBits = 8, kScaleRows = 128, kScaleColumns = 128, kRounds = 1;

  // Moved into an fp16's fields, a byte is 2^-8 of its value, even if it is subnormal.
  template <class Body>
  static PK_INLINE void decode(const uint8_t* block, Body body) {
    PK_UNROLL for (int part = 0; part < kBlockVectors / 2; ++part) {
      const U16 pairs = load<U16>(block + part % 2 * sizeof(U16));
      // The arithmetic shift leaves a copy of the sign in the exponent's top bit.
      const U16 moved = U16(I16(part < 2 ? pairs << 8 : pairs) >> 1) & 0xbf80;
      // That bit belongs to NaN, the only magnitude that carries into it.
      F16 halves[kPairLanes];
      store(halves, moved | ((moved + 0x80) & 0x4000));
      body(2 * part, load_f16(halves));
      body(2 * part + 1, load_f16(halves + kLanes));
    }
  }

  static PK_INLINE F32 lane_scales(const float* scales) { return splat(*scales * 256); }
};

// kLanes bytes, each 2^(byte - 127). The least is subnormal in fp32, and 255 is NaN.
PK_INLINE F32 e8m0(const uint8_t* from) {
#if PK_LANES == 16
  const U32 bytes = U32(_mm512_cvtepu8_epi32(load<__m128i>(from)));
#elif PK_LANES == 8
  const U32 bytes = U32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  const U32 bytes = {from[0], from[1], from[2], from[3]};
#endif
  return F32(bytes << 23 | (U32(I32((bytes - 1) & 255) > 253) & 1 << 22));
}

}  // namespace pk::PK_ISA
