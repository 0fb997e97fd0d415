// Rounding a row to int8, after a rotation that spreads an outlier over its neighbours.
#pragma once

#include "integers.h"
#include "rows.h"

namespace pk::PK_ISA {

constexpr int kRotated = 64;

// As `read_row`, with zeros up to a multiple of `step`.
PK_INLINE int64_t read_padded(float* to, Row x, int64_t count, int step) {
  read_row(to, x, count);
  const int64_t padded = round_up(count, step);
  for (int64_t at = round_up(count, kPairLanes); at < padded; at += kLanes) store(to + at, F32{});
  return padded;
}

// With kRotates, multiplies each kRotated values by Sylvester's orthonormal Hadamard matrix, in
// place. Returns the largest magnitude among the results, or NaN if there is one.
template <bool kRotates>
inline float rotate_and_measure(float* values, int64_t count) {
  constexpr int kPairs = kRotated / kPairLanes;
  I32 largest = {};
  for (float* block = values; block < values + count; block += kRotated) {
    F32 v[2 * kPairs];
    PK_UNROLL for (int i = 0; i < 2 * kPairs; ++i) v[i] = load(block + i * kLanes);
    if constexpr (kRotates) {
      PK_UNROLL for (F32& lanes : v) lanes *= 0.125f;
      // Each round puts the sums of neighbours before their differences.
      PK_UNROLL for (int round = 1; round < kRotated; round *= 2) {
        Pair parts[kPairs];
        PK_UNROLL for (int i = 0; i < kPairs; ++i) parts[i] = unzip({v[2 * i], v[2 * i + 1]});
        PK_UNROLL for (int i = 0; i < kPairs; ++i) {
          v[i] = parts[i].first + parts[i].second;
          v[kPairs + i] = parts[i].first - parts[i].second;
        }
      }
      PK_UNROLL for (int i = 0; i < 2 * kPairs; ++i) store(block + i * kLanes, v[i]);
    }
    PK_UNROLL for (F32 lanes : v) largest = max(largest, I32(lanes) & 0x7fffffff);
  }
  int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = max(bits, largest[lane]);
  return load<float>(&bits);
}

struct Rounded {
  float scale;
  float sum;  // of the codes, without their offset
};

// Writes codes up to a multiple of kRotated, for which `spare` has room too. The largest magnitude
// is taken to be at least `least`, which keeps its inverse finite and lets a NaN through.
template <bool kRotates = true, class Code>
PK_INLINE Rounded round_row(Code* codes, int offset, Row x, int64_t count, float* spare,
                            float least = 0x1p-100f) {
  constexpr float kRounder = 0x1.8p23f;
  count = read_padded(spare, x, count, kRotated);
  const float largest = max(least, rotate_and_measure<kRotates>(spare, count));
  const float inverse = 127 / largest;
  F32 sums = {};
  for (int64_t at = 0; at < count; at += kLanes) {
    const F32 scaled = load(spare + at) * inverse;
    store_codes(codes + at, scaled, offset);
    sums += (scaled + kRounder) - kRounder;
  }
  return {largest / 127, sum(sums)};
}

}  // namespace pk::PK_ISA
