// One thread's AMX registers, after the pseudocode and the exceptions in Intel's manual (volume 2,
// LDTILECFG to TILEZERO). Where a chip would raise an exception, the process aborts with the
// reason.
#pragma once

#include <xmmintrin.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace amx_model {

inline void require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "AMX model: %s\n", fault);
  std::abort();
}

class Tiles {
 public:
  bool is_configured() const { return config_.palette != 0; }

  void load_config(const char* from) {
    Config given;
    std::memcpy(&given, from, sizeof given);
    require(given.palette <= 1, "the palette is unknown");
    release();
    if (given.palette == 0) return;
    for (uint8_t byte : given.reserved) require(byte == 0, "a reserved byte is set");
    for (int tile = 0; tile < 16; ++tile) {
      const int rows = given.rows[tile], bytes = given.row_bytes[tile];
      require(tile < kNames || (rows == 0 && bytes == 0), "a reserved byte is set");
      require(rows <= kRows && bytes <= 4 * kWords, "a tile is too large");
      require((rows == 0) == (bytes == 0), "a tile has only one of rows and bytes");
    }
    config_ = given;
  }

  void store_config(char* to) const { std::memcpy(to, &config_, sizeof config_); }
  void release() { *this = {}; }

  void zero(int tile) {
    require_valid(tile);
    std::memset(data_[tile], 0, sizeof data_[tile]);
    config_.start_row = 0;
  }

  void load(int tile, const char* from, int64_t stride) {
    each_row(tile, [&](int row, int bytes) {
      std::memcpy(data_[tile][row], from + row * stride, bytes);
    });
  }

  void store(int tile, char* to, int64_t stride) {
    each_row(tile,
             [&](int row, int bytes) { std::memcpy(to + row * stride, data_[tile][row], bytes); });
  }

  // TDPBF16PS. The even and the odd products are summed apart, from zero, and then join the sum.
  void add_products(int sums, int left, int right) {
    require(sums != left && sums != right && left != right, "a product names a tile twice");
    const int columns = words(sums), depth = words(left);
    require(words(right) == columns && config_.rows[left] == config_.rows[sums] &&
                config_.rows[right] == depth,
            "the shapes of a product do not fit");
    // Whatever the thread's mode: round to nearest even, and subnormals in or out are zero.
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(0x9fc0);
    for (int m = 0; m < config_.rows[sums]; ++m)
      add_row(data_[sums][m], data_[left][m], data_[right], depth, columns);
    _mm_setcsr(mode);
    config_.start_row = 0;
  }

 private:
  static constexpr int kNames = 8, kRows = 16, kWords = 16;
  using Row = uint32_t[kWords];

  struct Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  static float as_float(uint32_t bits) {
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  // Out of line, so that no arithmetic moves past a change of mode.
  __attribute__((noinline)) static void add_row(Row sums, const Row left, const Row* right,
                                                int depth, int columns) {
    float even[kWords] = {}, odd[kWords] = {};
    for (int k = 0; k < depth; ++k) {
      for (int n = 0; n < kWords; ++n) {
        even[n] = std::fma(as_float(left[k] << 16), as_float(right[k][n] << 16), even[n]);
        odd[n] = std::fma(as_float(left[k] & ~0xffffu), as_float(right[k][n] & ~0xffffu), odd[n]);
      }
    }
    for (int n = 0; n < columns; ++n) {
      const float sum = as_float(sums[n]) + (even[n] + odd[n]);
      std::memcpy(&sums[n], &sum, sizeof sum);
    }
  }

  void require_valid(int tile) const {
    require(is_configured(), "the tiles are not configured");
    require(tile < kNames && config_.rows[tile] != 0, "this tile is not configured");
  }

  int words(int tile) const {
    require_valid(tile);
    require(config_.row_bytes[tile] % 4 == 0, "a row is not whole words");
    return config_.row_bytes[tile] / 4;
  }

  // Nothing writes outside a tile's shape, so that part stays zero.
  template <class Body>
  void each_row(int tile, Body body) {
    const int bytes = 4 * words(tile);
    require(config_.start_row < config_.rows[tile], "the start row is past the tile");
    for (int row = config_.start_row; row < config_.rows[tile]; ++row) body(row, bytes);
    config_.start_row = 0;
  }

  Config config_ = {};
  Row data_[kNames][kRows] = {};
};

}  // namespace amx_model
