// The vector types of one level, and the operations that need no intrinsics.
// A level's header sets PK_LANES and includes this first.
#pragma once

#include <stdint.h>

#define PK_INLINE inline __attribute__((always_inline))
#define PK_INLINE_LAMBDA __attribute__((always_inline))
// Loops over a register tile must unroll, or the tile lives in memory.
#define PK_UNROLL _Pragma("GCC unroll 32")

namespace pk::PK_ISA {

constexpr int kLanes = PK_LANES;

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using I16 = int16_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(4 * kLanes)));

struct Bf16 {
  uint16_t bits;
};

struct F16 {
  uint16_t bits;
};

// 2 * kLanes consecutive values: in two halves, or as the even and the odd ones.
struct Pair {
  F32 first;
  F32 second;
};

template <class T = F32>
PK_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
PK_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(T));
}

PK_INLINE F32 splat(float value) { return value - F32{}; }

PK_INLINE I32 lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(kNumbers);
}

template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T max(T a, T b) {
  return a > b ? a : b;
}

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// Each 32-bit lane holds two bf16 values, the even one in its low half.
PK_INLINE Pair unpack_bf16(U32 words) { return {F32(words << 16), F32(words & 0xffff0000)}; }

// The reverse, rounding to nearest even, in plain integer arithmetic.
PK_INLINE U32 round_to_bf16_pairs(Pair even_odd) {
  const auto rounded = [](F32 value) PK_INLINE_LAMBDA {
    const U32 bits = U32(value);
    return value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  };
  return rounded(even_odd.first) >> 16 | (rounded(even_odd.second) & 0xffff0000);
}

}  // namespace pk::PK_ISA
