// BF16 products on AMX's tile registers.
//
// All eight tiles are 16 rows of 16 words. Tiles 0 to 3 hold a block of 32 by 32 sums, 4 and 5 the
// left operand's upper and lower rows, and 6 and 7 the right operand's two vectors. An operand's
// ragged edge goes through a square padded with zeros, so nothing past it is read, and a sum's bits
// do not depend on how many zeros follow its terms.
#pragma once

#include "simd.h"

namespace pk::PK_ISA {

constexpr int kBlockSide = 2 * kLanes;

// GCC's intrinsics do not say what memory they read or write, so it would move or drop the accesses
// around them.
PK_INLINE void fence(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

// Configures this thread's tiles for a scope. oneDNN runs on the same threads, so at the end the
// tiles are released, or get back the configuration that it had left.
class TileScope {
 public:
  TileScope() {
    Config ours = {};
    ours.palette = 1;
    for (int tile = 0; tile < 8; ++tile) ours.rows[tile] = kLanes, ours.row_bytes[tile] = 64;
    fence(&before_);
    _tile_storeconfig(&before_);
    configure(ours);
  }

  ~TileScope() { before_.palette ? configure(before_) : _tile_release(); }
  TileScope(const TileScope&) = delete;
  TileScope& operator=(const TileScope&) = delete;

 private:
  struct alignas(64) Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  static PK_INLINE void configure(const Config& config) {
    fence(&config);
    _tile_loadconfig(&config);
    fence(&config);
  }

  Config before_ = {};
};

// Up to 16 by 16 words, as a tile load takes them.
class Square {
 public:
  PK_INLINE Square(const float* from, int64_t pitch, int64_t rows, int64_t words)
      : data_(from), pitch_(pitch) {
    if (rows < kLanes || words < kLanes) pad(rows, min<int64_t>(words, kLanes));
    fence(data_);
  }
  PK_INLINE ~Square() { fence(data_); }

  const float* data() const { return data_; }
  int64_t row_bytes() const { return pitch_ * sizeof(float); }

 private:
  __attribute__((noinline)) void pad(int64_t rows, int64_t words) {
    for (int r = 0; r < kLanes; ++r) {
      store(padded_[r], r < rows && words == kLanes ? load(data_ + r * pitch_) : F32{});
      if (r < rows && words < kLanes) __builtin_memcpy(padded_[r], data_ + r * pitch_, 4 * words);
    }
    data_ = padded_[0], pitch_ = kLanes;
  }

  const float* data_;
  int64_t pitch_;
  alignas(kCacheLine) float padded_[kLanes][kLanes];
};

// A macro, because the intrinsics take a tile's number only as a literal.
#define PK_LOAD_TILE(tile, ...)                           \
  {                                                       \
    const Square square(__VA_ARGS__);                     \
    _tile_loadd(tile, square.data(), square.row_bytes()); \
  }

// sums[r][c] is the sum over d of left[r][d] . right[d][c], for up to kBlockSide rows and kVectors
// vectors of columns. It needs a TileScope.
template <int kVectors>
__attribute__((noinline)) void multiply_block(float (*sums)[kBlockSide], const float* left,
                                              int64_t left_pitch, const float* right,
                                              int64_t right_pitch, int64_t rows, int64_t depth) {
  const bool is_wide = kVectors == 2, is_tall = rows > kLanes;
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t d = 0; d < depth; d += kLanes) {
    PK_LOAD_TILE(4, left + d, left_pitch, rows, depth - d)
    PK_LOAD_TILE(6, right + d * right_pitch, right_pitch, depth - d, kLanes)
    _tile_dpbf16ps(0, 4, 6);
    if (is_wide) {
      PK_LOAD_TILE(7, right + d * right_pitch + kLanes, right_pitch, depth - d, kLanes)
      _tile_dpbf16ps(1, 4, 7);
    }
    if (!is_tall) continue;
    PK_LOAD_TILE(5, left + kLanes * left_pitch + d, left_pitch, rows - kLanes, depth - d)
    _tile_dpbf16ps(2, 5, 6);
    if (is_wide) _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, &sums[0][0], sizeof sums[0]);
  if (is_wide) _tile_stored(1, &sums[0][kLanes], sizeof sums[0]);
  if (is_tall) _tile_stored(2, &sums[kLanes][0], sizeof sums[0]);
  if (is_tall && is_wide) _tile_stored(3, &sums[kLanes][kLanes], sizeof sums[0]);
  fence(sums);
}

#undef PK_LOAD_TILE

}  // namespace pk::PK_ISA
