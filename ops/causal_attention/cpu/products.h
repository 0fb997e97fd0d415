// The one matrix product of attention on many rows: row-major words times a panel.
#pragma once

#include "../../runtime/cpu/simd/matmul.h"
#include "keys.h"

namespace pk::PK_ISA {

// Calls finish(sums, r, lane) with the sum over d of left[r][d] * right[d][lane...], for an even
// number of rows.
template <class Words, int kLeftPitch, class Finish>
PK_INLINE void multiply(const float (*left)[kLeftPitch], const float (*right)[kPanel], int rows,
                        int depth, Lookahead& lookahead, Finish finish) {
  for_row_tiles(rows, [&](auto height, int64_t first) PK_INLINE_LAMBDA {
    lookahead();
    Tile<decltype(height)::value> tile = {};
    tile.template add_product<Words, kLeftPitch, 1, kPanel>(left[first], right[0], depth);
    tile.each([&](F32 sums, int r, int lane) PK_INLINE_LAMBDA { finish(sums, first + r, lane); });
  });
}

}  // namespace pk::PK_ISA
