// Words of small integers, for `Tile`. The sums are int32, held in the bits of an F32.
#pragma once

#include "simd.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

#if defined(__AVX512BW__) || PK_LANES == 8
#define PK_HAS_WIDE_INTEGERS
#endif

namespace pk::PK_ISA {

// Read a tile's sums through this. If GCC sees them as both types, it keeps two copies in the loop.
PK_INLINE I32 integer_sums(F32 sums) {
#ifdef PK_HAS_WIDE_INTEGERS
  asm("" : "+v"(sums));
#endif
  return I32(sums);
}

PK_INLINE F32 broadcast_word(const float* word) { return F32(U32{} + load<uint32_t>(word)); }

// kPairLanes signed bytes, each in 16 bits.
PK_INLINE I16 load_bytes(const void* from) {
#if defined(__AVX512BW__)
  return I16(_mm512_cvtepi8_epi16(load<__m256i>(from)));
#elif PK_LANES == 8
  return I16(_mm256_cvtepi8_epi16(load<__m128i>(from)));
#else
  using Bytes = int8_t __attribute__((vector_size(kPairLanes)));
  return __builtin_convertvector(load<Bytes>(from), I16);
#endif
}

// Bytes in 16 bits each, for chips without a dot product of bytes. It takes as many
// multiplications as pmaddubsw would, and cannot saturate.
struct Int16Words {
  using Code = int16_t;
  static constexpr int kValues = 2, kOffset = 0;

  static PK_INLINE F32 broadcast(const float* word) { return broadcast_word(word); }
  static PK_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
#ifdef PK_HAS_WIDE_INTEGERS
    F32 products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(c), "=v"(products) : "v"(a), "v"(b));
    return c;
#elif defined(__SSE2__) && PK_LANES == 4
    return F32(I32(c) + __builtin_ia32_pmaddwd128(I16(a), I16(b)));
#elif defined(PK_ISA_neon)
    return F32(vpadalq_s16(int32x4_t(c), int16x8_t(I16(a) * I16(b))));
#else
    const auto low = [](F32 word) PK_INLINE_LAMBDA { return I32(U32(word) << 16) >> 16; };
    return F32(I32(c) + low(a) * low(b) + (I32(a) >> 16) * (I32(b) >> 16));
#endif
  }
};

#if defined(__AVX512BW__) || defined(PK_ISA_neon)
#define PK_HAS_INT8_DOT

// Four bytes. The broadcast operand is signed, and the other is stored plus kOffset, so a sum is
// too large by kOffset times the sum of the broadcast values.
//
// Only some of a level's chips have the instruction, so it is in assembly: ask `runs()` first.
struct Int8Words {
  using Code = int8_t;
  static constexpr int kValues = 4;

  static PK_INLINE F32 broadcast(const float* word) { return broadcast_word(word); }
#ifdef __aarch64__
  static constexpr int kOffset = 0;

  static bool runs() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
  static PK_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(c) : "w"(b), "w"(a));
    return c;
  }
#else
  static constexpr int kOffset = 128;

  static bool runs() { return __builtin_cpu_supports("avx512vnni"); }
  static PK_INLINE F32 multiply_add(F32 a, F32 b, F32 c) {
    asm("vpdpbusd %2, %1, %0" : "+v"(c) : "v"(b), "v"(a));
    return c;
  }
#endif
};
#endif

// Rounds values within [-127, 127] to nearest even, and stores them plus `offset`.
template <class Code>
PK_INLINE void store_codes(Code* to, F32 values, int offset) {
  // Adding this leaves the integer in the low bits.
  const I32 codes = I32(values + (0x1.8p23f + offset));
#if defined(__AVX512BW__)
  if constexpr (sizeof(Code) == 1) return store(to, _mm512_cvtepi32_epi8(__m512i(codes)));
#endif
  typedef Code Codes __attribute__((vector_size(kLanes * sizeof(Code))));
  store(to, __builtin_convertvector(codes, Codes));
}

}  // namespace pk::PK_ISA
