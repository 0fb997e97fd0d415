// The one matrix product of attention on many rows: row-major words times a panel.
#pragma once

#include "../../runtime/cpu/simd/panel_product.h"
#include "keys.h"

namespace pk::PK_ISA {

// Calls finish(sums, r, lane) with the sum over d of left[r][d] * right[d][lane...], for an even
// number of rows.
template <class Words, int kLeftPitch, class Finish>
PK_INLINE void multiply(const float (*left)[kLeftPitch], const float (*right)[kPanel], int rows,
                        int depth, Lookahead& lookahead, Finish finish) {
  multiply_panel<Words>(left[0], kLeftPitch, right[0], kPanel, rows, depth,
                        [&](auto& tile, int64_t first) PK_INLINE_LAMBDA {
                          lookahead();
                          tile.each([&](F32 sums, int r, int lane)
                                        PK_INLINE_LAMBDA { finish(sums, first + r, lane); });
                        });
}

}  // namespace pk::PK_ISA
