// A row-major matrix of words times a panel: in registers, or at the amx level on AMX's tiles.
#pragma once

#include "matmul.h"

#ifdef PK_ISA_amx
#include "amx.h"
#endif

namespace pk::PK_ISA {

template <class Words>
constexpr bool kOnTiles = false;
#ifdef PK_ISA_amx
template <>
inline constexpr bool kOnTiles<Bf16Words> = true;
#endif

// Calls finish(tile, first row) with each register tile of left times right, from the top down.
// `rows` is even, the pitches and the depth count words, and `finish` changes neither operand.
template <class Words, int kVectors = kTileVectors, class Finish>
PK_INLINE void multiply_panel(const float* left, int64_t left_pitch, const float* right,
                              int64_t right_pitch, int64_t rows, int64_t depth, Finish finish) {
#ifdef PK_ISA_amx
  if constexpr (kOnTiles<Words>) {
    alignas(kCacheLine) float sums[kBlockSide][kBlockSide];
    for (int64_t block = 0; block < rows; block += kBlockSide) {
      const int64_t count = min<int64_t>(kBlockSide, rows - block);
      multiply_block<kVectors>(sums, left + block * left_pitch, left_pitch, right, right_pitch,
                               count, depth);
      for_row_tiles(count, [&](auto height, int64_t first) PK_INLINE_LAMBDA {
        Tile<decltype(height)::value, kVectors> tile;
        tile.each([&](F32& sum, int r, int c)
                      PK_INLINE_LAMBDA { sum = load(&sums[first + r][c]); });
        finish(tile, block + first);
      });
    }
    return;
  }
#endif
  for_row_tiles(rows, [&](auto height, int64_t first) PK_INLINE_LAMBDA {
    Tile<decltype(height)::value, kVectors> tile = {};
    tile.template add_product<Words>(left + first * left_pitch, left_pitch, 1, right, right_pitch,
                                     depth);
    finish(tile, first);
  });
}

}  // namespace pk::PK_ISA
