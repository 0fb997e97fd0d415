// The rotation that spreads an outlier over its neighbours before values are rounded to int8.
#pragma once

#include "simd.h"

namespace pk::PK_ISA {

constexpr int kRotated = 64;

// Multiplies each kRotated values by Sylvester's orthonormal Hadamard matrix, in place. Returns
// the largest magnitude among the results, or NaN if there is one.
inline float rotate(float* values, int64_t count) {
  constexpr int kPairs = kRotated / kPairLanes;
  I32 largest = {};
  for (float* block = values; block < values + count; block += kRotated) {
    F32 v[2 * kPairs];
    PK_UNROLL for (int i = 0; i < 2 * kPairs; ++i) v[i] = load(block + i * kLanes) * 0.125f;
    // Each round puts the sums of neighbours before their differences.
    PK_UNROLL for (int round = 1; round < kRotated; round *= 2) {
      Pair parts[kPairs];
      PK_UNROLL for (int i = 0; i < kPairs; ++i) parts[i] = unzip({v[2 * i], v[2 * i + 1]});
      PK_UNROLL for (int i = 0; i < kPairs; ++i) {
        v[i] = parts[i].first + parts[i].second;
        v[kPairs + i] = parts[i].first - parts[i].second;
      }
    }
    PK_UNROLL for (int i = 0; i < 2 * kPairs; ++i) {
      store(block + i * kLanes, v[i]);
      largest = max(largest, I32(v[i]) & 0x7fffffff);
    }
  }
  int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = max(bits, largest[lane]);
  return load<float>(&bits);
}

}  // namespace pk::PK_ISA
