// Rounding a row to int8.
#pragma once

#include "../../runtime/cpu/simd/hadamard.h"
#include "../../runtime/cpu/simd/integers.h"
#include "../../runtime/cpu/simd/rows.h"

namespace pk::PK_ISA {

// As `read_row`, with zeros up to a multiple of `step`.
PK_INLINE int64_t read_padded(float* to, Row x, int64_t count, int step) {
  read_row(to, x, count);
  const int64_t padded = round_up(count, step);
  for (int64_t at = round_up(count, kPairLanes); at < padded; at += kLanes) store(to + at, F32{});
  return padded;
}

// Returns the scale. `spare` has room for the padded row.
template <class Code>
inline float round_row(Code* codes, int offset, Row x, int64_t count, float* spare) {
  count = read_padded(spare, x, count, kRotated);
  // The least keeps the inverse finite, and lets a NaN through.
  const float largest = max(0x1p-100f, rotate(spare, count)), inverse = 127 / largest;
  for (int64_t at = 0; at < count; at += kLanes) {
    store_codes(codes + at, load(spare + at) * inverse, offset);
  }
  return largest / 127;
}

}  // namespace pk::PK_ISA
