// Picks this compilation's level, and builds the shared vector operations on it.
#pragma once

#if defined(PK_ISA_avx512) || defined(PK_ISA_avx512bf16)
#include "avx512.h"
#elif defined(PK_ISA_avx2)
#include "avx2.h"
#elif defined(PK_ISA_neon)
#include "neon.h"
#else
#include "portable.h"
#endif

namespace pk::PK_ISA {

constexpr int kPairLanes = 2 * kLanes;
constexpr int kCacheLine = 64;

#ifndef PK_HAS_SHUFFLES
// In each 32-bit lane, one 16-bit half of a below the same half of b.
PK_INLINE U32 low_halves(U32 a, U32 b) { return (a & 0xffff) | b << 16; }
PK_INLINE U32 high_halves(U32 a, U32 b) { return a >> 16 | (b & 0xffff0000); }

PK_INLINE void transpose(F32 (&rows)[kLanes]) {
  PK_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Pair zipped[kLanes / 2];
    PK_UNROLL for (int r = 0; r < kLanes / 2; ++r) zipped[r] = zip({rows[r], rows[r + kLanes / 2]});
    PK_UNROLL for (int r = 0; r < kLanes / 2; ++r) {
      rows[2 * r] = zipped[r].first;
      rows[2 * r + 1] = zipped[r].second;
    }
  }
}
#endif

// Transposes a square of kLanes by kLanes 32-bit words.
PK_INLINE void transpose_square(float* to, int64_t to_pitch, const float* from,
                                int64_t from_pitch) {
  F32 rows[kLanes];
  PK_UNROLL for (int r = 0; r < kLanes; ++r) rows[r] = load(from + r * from_pitch);
  transpose(rows);
  PK_UNROLL for (int r = 0; r < kLanes; ++r) store(to + r * to_pitch, rows[r]);
}

// kPairLanes values as the even ones and the odd ones, which is the cheapest order for bf16.
PK_INLINE Pair load_even_odd(const Bf16* from) { return unpack_bf16(load<U32>(from)); }
PK_INLINE void store_even_odd(Bf16* to, Pair values) { store(to, pack_bf16(values)); }

// kPairLanes values in their own order.
PK_INLINE Pair load_halves(const float* from) { return {load(from), load(from + kLanes)}; }
PK_INLINE Pair load_halves(const F16* from) { return {load_f16(from), load_f16(from + kLanes)}; }
PK_INLINE Pair load_halves(const Bf16* from) { return zip(load_even_odd(from)); }

PK_INLINE void store_halves(float* to, Pair values) {
  store(to, values.first);
  store(to + kLanes, values.second);
}

PK_INLINE void store_halves(F16* to, Pair values) {
  store_f16(to, values.first);
  store_f16(to + kLanes, values.second);
}

PK_INLINE void store_halves(Bf16* to, Pair values) { store_even_odd(to, unzip(values)); }

template <class T>
PK_INLINE Pair load_even_odd(const T* from) {
  return unzip(load_halves(from));
}

template <class T>
PK_INLINE void store_even_odd(T* to, Pair values) {
  store_halves(to, zip(values));
}

PK_INLINE void prefetch_line(const void* at) { __builtin_prefetch(at, 0, 2); }

// Asks for `bytes` in L2.
PK_INLINE void prefetch(const void* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) {
    prefetch_line(static_cast<const char*>(from) + at);
  }
}

}  // namespace pk::PK_ISA
