// Turning each format of weight into words, in registers.
//
// A format has:
//   Words, kBits              what it is multiplied as, and the bits of a stored value
//   kStep                     the values that `decode` takes at once
//   kInPlace                  whether they are stored as words already
//   kEvenOdd                  whether each kPairLanes come out as the even ones and then the odd
//   kScaleRows                how many rows share the scale of a step, or 0
//   decode(from, scale, body) calls body(j, words) on each vector, for a scale in fp32 or E8M0
#pragma once

#include "../../runtime/cpu/simd/integers.h"
#include "../../runtime/cpu/simd/matmul.h"

namespace pk::PK_ISA {

struct Unscaled {
  static constexpr int kStep = 32, kScaleRows = 0;
  static constexpr bool kInPlace = false, kEvenOdd = false;
};

template <class Kind>
struct AsStored : Unscaled {
  using Words = Kind;
  static constexpr int kBits = 32 / Words::kValues, kStep = kBits == 8 ? 64 : 32;
  static constexpr bool kInPlace = true;

  template <class Body>
  static PK_INLINE void decode(const char* from, float, Body body) {
    PK_UNROLL for (int j = 0; j < kStep / Words::kValues / kLanes; ++j) {
      body(j, load(from + j * sizeof(F32)));
    }
  }
};

template <class T, bool kIsEvenOdd>
struct Widened : Unscaled {
  using Words = Fp32Words;
  static constexpr int kBits = 16;
  static constexpr bool kEvenOdd = kIsEvenOdd;

  template <class Body>
  static PK_INLINE void decode(const char* from, float, Body body) {
    PK_UNROLL for (int j = 0; j < kStep / kLanes; j += 2) {
      const T* values = reinterpret_cast<const T*>(from) + j * kLanes;
      const Pair pair = kEvenOdd ? load_even_odd(values) : load_halves(values);
      body(j, pair.first);
      body(j + 1, pair.second);
    }
  }
};

struct WidenedInt8 : Unscaled {
  using Words = Int16Words;
  static constexpr int kBits = 8, kStep = 64;

  template <class Body>
  static PK_INLINE void decode(const char* from, float, Body body) {
    PK_UNROLL for (int j = 0; j < kStep / kPairLanes; ++j) {
      body(j, F32(load_bytes(from + j * kPairLanes)));
    }
  }
};

// 2^(byte - 127). The least is subnormal in fp32, and 255 is NaN.
inline constexpr struct E8m0 {
  uint32_t bits[256] = {};

  constexpr E8m0() {
    for (uint32_t byte = 0; byte < 256; ++byte) bits[byte] = byte << 23 | (byte % 255 == 0) << 22;
  }
  PK_INLINE float operator()(uint8_t byte) const { return load<float>(bits + byte); }
} e8m0;

struct Fp8 : Unscaled {
  using Words = Fp32Words;
  static constexpr int kBits = 8, kStep = 128, kScaleRows = 128;

  // Moved into an fp16's fields, a byte is this many times smaller, even if it is subnormal.
  static constexpr float kShrunk = 256;

  template <class Body>
  static PK_INLINE void decode(const char* from, float scale, Body body) {
    const F32 factor = splat(scale * kShrunk);
    PK_UNROLL for (int j = 0; j < kStep / kLanes; j += 2) {
      // The widening leaves a copy of the sign in the exponent's top bit.
      const U16 moved = U16(load_bytes(from + j * kLanes)) << 7;
      // That bit belongs to NaN, the only magnitude that carries into it. The copies cancel.
      F16 halves[kPairLanes];
      store(halves, moved ^ ((moved + 0x80) & 0x4000));
      body(j, load_f16(halves) * factor);
      body(j + 1, load_f16(halves + kLanes) * factor);
    }
  }
};

// The value of each lane's lowest nibble, times the scale.
PK_INLINE F32 e2m1(U32 nibbles, float scale) {
#if PK_LANES == 16
  constexpr F32 kValues = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
  return _mm512_permutexvar_ps(__m512i(nibbles), kValues * scale);
#elif PK_LANES == 8
  // The whole nibble is shifted up to give the sign, and the table cancels its other three bits.
  const U32 table = U32(F32{0, .5, 1, 1.5, 2, 3, 4, 6} * scale) ^ U32(lane_numbers()) << 28;
  return F32(U32(_mm256_permutevar8x32_ps(F32(table), __m256i(nibbles))) ^ nibbles << 28);
#else
  // Read as normal numbers, the two subnormals come out as 0.5 and 0.75.
  const F32 normal = F32(((nibbles & 7) << 22) + (126 << 23));
  return F32(U32(min(normal, normal + normal - 1)) | (nibbles & 8) << 28) * scale;
#endif
}

struct Fp4 : Unscaled {
  using Words = Fp32Words;
  static constexpr int kBits = 4, kScaleRows = 1;
  static constexpr bool kEvenOdd = kLanes == 16;

  template <class Body>
  static PK_INLINE void decode(const char* from, float scale, Body body) {
#if PK_LANES == 16
    const U32 bytes = U32(_mm512_cvtepu8_epi32(load<__m128i>(from)));
    body(0, e2m1(bytes, scale));
    body(1, e2m1(bytes >> 4, scale));
#else
    PK_UNROLL for (int j = 0; j < kStep / kLanes; ++j) {
      const U32 word = U32{} + load<uint32_t>(from + j * kLanes / 8 * 4);
      body(j, e2m1(word >> U32((lane_numbers() + j * kLanes % 8) * 4), scale));
    }
#endif
  }
};

#ifdef PK_HAS_BF16_DOT
// Times a power of two, every value of these two is exact in bf16. So their scales are E8M0.
struct Fp8AsBf16 : Fp8 {
  using Words = Bf16Words;

  template <class Body>
  static PK_INLINE void decode(const char* from, float scale, Body body) {
    F32 low = {};
    Fp8::decode(from, scale, [&](int j, F32 values) PK_INLINE_LAMBDA {
      if (j % 2) body(j / 2, F32(_mm512_cvtne2ps_pbh(values, low)));
      low = values;
    });
  }
};

// For each scale, the bf16 value of each nibble, twice over.
inline constexpr struct ScaledE2m1 {
  alignas(kCacheLine) uint16_t bits[256][32] = {};

  constexpr ScaledE2m1() {
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 32; ++code) {
        const int exponent = scale + (code >> 1 & 3) - 1, half = (code & 7) > 1 && code & 1;
        const int finite = (code & 7) == 0 || exponent <= 0 ? 0 : exponent << 7 | half << 6;
        bits[scale][code] = scale == 255 ? 0x7fc0 : (code & 8) << 12 | min(finite, 0x7f80);
      }
    }
  }
} kScaledE2m1;

struct Fp4AsBf16 : Fp4 {
  using Words = Bf16Words;
  static constexpr bool kEvenOdd = false;

  template <class Body>
  static PK_INLINE void decode(const char* from, uint8_t scale, Body body) {
    const U32 bytes = U32(_mm512_cvtepu8_epi32(load<__m128i>(from)));
    const __m512i table = load<__m512i>(kScaledE2m1.bits[scale]);
    body(0, F32(_mm512_permutexvar_epi16(__m512i(bytes | bytes << 12), table)));
  }
};
#endif

}  // namespace pk::PK_ISA
