// The register-tile matrix product.
//
// Operands are 32-bit words: one fp32 value, or two bf16 values that are neighbours along the
// summed axis. The left operand is broadcast a word at a time; the right is read in whole vectors.
#pragma once

#include "simd.h"

namespace pk::PK_ISA {

struct Fp32Words {
  static constexpr int kValues = 1;

  static PK_INLINE F32 broadcast(const float* word) { return splat(*word); }
  static PK_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return fma(a, b, c); }
};

#ifdef PK_HAS_BF16_DOT
struct Bf16Words {
  static constexpr int kValues = 2;

  static PK_INLINE F32 broadcast(const float* word) { return F32(U32{} + load<uint32_t>(word)); }
  static PK_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return dot_bf16(U32(a), U32(b), c); }
};
#endif

template <int kRowCount, int kVectorCount = kTileVectors>
struct Tile {
  static constexpr int kRows = kRowCount;

  F32 at[kRowCount][kVectorCount];

  // Calls body(value, row, first column) on each vector.
  template <class Body>
  PK_INLINE void each(Body body) {
    PK_UNROLL for (int r = 0; r < kRowCount; ++r) {
      PK_UNROLL for (int v = 0; v < kVectorCount; ++v) body(at[r][v], r, v * kLanes);
    }
  }

  // this[r][c] += left[r * row_step + d * depth_step] * right[d * right_pitch + c], over d.
  template <class Words>
  PK_INLINE void add_product(const float* left, int64_t row_step, int64_t depth_step,
                             const float* right, int64_t right_pitch, int64_t depth) {
    _Pragma("GCC unroll 2") for (const float* end = right + depth * right_pitch; right != end;
                                 left += depth_step, right += right_pitch) {
      F32 columns[kVectorCount];
      PK_UNROLL for (int v = 0; v < kVectorCount; ++v) columns[v] = load(right + v * kLanes);
      PK_UNROLL for (int r = 0; r < kRowCount; ++r) {
        const F32 word = Words::broadcast(left + r * row_step);
        PK_UNROLL for (int v = 0; v < kVectorCount; ++v) {
          at[r][v] = Words::multiply_add(word, columns[v], at[r][v]);
        }
      }
    }
  }

  template <class Words, int kRowStep, int kDepthStep, int kRightPitch>
  PK_INLINE void add_product(const float* left, const float* right, int64_t depth) {
    add_product<Words>(left, kRowStep, kDepthStep, right, kRightPitch, depth);
  }
};

template <int kCount>
struct Rows {
  static constexpr int value = kCount;
};

// Covers an even number of rows with the tallest tiles that fit: body(Rows<n>, first row).
template <class Body>
PK_INLINE void for_row_tiles(int64_t rows, Body body) {
  int64_t row = 0;
  // Two tiles of four rows beat one of six and one of two, which cannot fill the pipes.
  for (; rows - row >= kTileRows && (kTileRows != 6 || rows - row != 8); row += kTileRows) {
    body(Rows<kTileRows>{}, row);
  }
  if constexpr (kTileRows > 4) {
    for (; rows - row >= 4; row += 4) body(Rows<4>{}, row);
  }
  if (row < rows) body(Rows<2>{}, row);
}

}  // namespace pk::PK_ISA
