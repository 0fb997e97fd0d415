// A matmul that reads narrow weights in place, where widening all of them first would cost more
// than the product.
//
// Tokens lie along the lanes, so only x is transposed. A tile's rows of the weight are widened into
// L1 and broadcast from there, while the next tile's are fetched. A task is a block of tokens by a
// block of outputs, and each sum runs over K in one order, whatever the blocks.
#pragma once

#include "simd/matmul.h"
#include "simd/rows.h"
#include "work.h"

namespace pk::PK_ISA {

// Weights gives a format:
//   kBlock                          it widens this many values at a time, in any order
//   widen(to, row, first, count)    with zeros after them, up to a multiple of kBlock
//   reorder(x, count)               gives values of x that order and those zeros
//   kLineValues, address(row, at)   for fetching ahead
template <class Weights>
class StagedLinear {
 public:
  // A tile's rows of this length take half of L1.
  static constexpr int kDepth = 512;

  StagedLinear(const pk_tensor& x, Weights weights, const pk_tensor& bias, const pk_tensor& out,
               Arena& arena)
      : x_(x), weights_(weights), bias_(bias), out_(out), b_(arena.take<Buffers>()) {}

  // About 10 us of work for each.
  int64_t most_workers() const { return out_.shape[1] * x_.shape[1] >> 15; }

  void run(const Worker& worker) {
    const int64_t tokens = out_.shape[0], outputs = out_.shape[1];
    if (tokens == 0 || outputs == 0) return;
    const int64_t blocks = round_up(ceil_div(outputs, kOutputs), worker.count);
    const int64_t step = round_up(ceil_div(outputs, blocks), kLanes),
                  runs = ceil_div(tokens, kTokens);
    for (int64_t task; (task = claim_task(worker)) < ceil_div(outputs, step) * runs;) {
      const int64_t token = task % runs * kTokens, output = task / runs * step;
      tokens_ = {token, min(token + kTokens, tokens)};
      outputs_ = {output, min(output + step, outputs)};
      start_from_bias();
      for (int64_t first = 0; first < x_.shape[1]; first += kDepth) {
        const int count = min<int64_t>(kDepth, x_.shape[1] - first);
        transpose_x(first, count);
        multiply(first, count);
      }
      write_sums();
    }
  }

 private:
  static constexpr int kPanel = kTileVectors * kLanes;
  // An odd number of cache lines, so that those rows fall in different cache sets.
  static constexpr int kPitch = kDepth + 16;
  // The blocks of x and of the sums take 256 KiB of L2 each.
  static constexpr int kTokens = 128;
  static constexpr int kOutputs = 512;

  struct alignas(kCacheLine) Buffers {
    float staged[kLanes > kTileRows ? kLanes : kTileRows][kPitch];
    float x[kTokens / kPanel][kDepth][kPanel];
    float sums[kOutputs][kTokens];
  };

  int token_count() const { return tokens_.end - tokens_.begin; }
  int output_count() const { return outputs_.end - outputs_.begin; }
  int64_t weight_row(int64_t n) const { return min(outputs_.begin + n, outputs_.end - 1); }

  void start_from_bias() {
    float* const bias = b_->staged[0];
    zero(bias, kOutputs);
    if (bias_.dtype != PK_ABSENT) read_row(bias, row_of(bias_, 0, outputs_.begin), output_count());
    for (int n = 0; n < round_up(output_count(), kLanes); ++n) {
      for (int t = 0; t < token_count(); t += kLanes) store(&b_->sums[n][t], splat(bias[n]));
    }
  }

  void transpose_x(int64_t first, int count) {
    for (int t = 0; t < token_count(); t += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        const int64_t token = min(tokens_.begin + t + i, tokens_.end - 1);
        read_row(b_->staged[i], row_of(x_, 1, token, first), count);
        Weights::reorder(b_->staged[i], count);
      }
      for (int d = 0; d < round_up(count, Weights::kBlock); d += kLanes) {
        transpose_square(&b_->x[t / kPanel][d][t % kPanel], kPanel, &b_->staged[0][d], kPitch);
      }
    }
  }

  void multiply(int64_t first, int count) {
    const int depth = round_up(count, Weights::kBlock);
    for_row_tiles(round_up(output_count(), 2), [&](auto height, int64_t n) PK_INLINE_LAMBDA {
      constexpr int kRows = decltype(height)::value;
      for (int r = 0; r < kRows; ++r)
        weights_.widen(b_->staged[r], weight_row(n + r), first, count);
      int t = 0;
      for (; token_count() - t > kPanel - kLanes; t += kPanel) {
        add_tile<kRows, kTileVectors>(n, t, first, depth);
      }
      for (; t < token_count(); t += kLanes) add_tile<kRows, 1>(n, t, first, depth);
    });
  }

  // A line of each of the next rows is asked for at a time, so that no request waits for another.
  template <int kRows, int kVectors>
  PK_INLINE void add_tile(int64_t n, int t, int64_t first, int depth) {
    constexpr int kStep = Weights::kLineValues;
    // Each block starts from zero, which keeps a long sum accurate.
    Tile<kRows, kVectors> tile = {};
    const int64_t next = weight_row(n + kRows);
    for (int d = 0; d < depth; d += kStep) {
      if (t == 0) {
        PK_UNROLL for (int r = 0; r < kRows; ++r)
            prefetch_line(weights_.address(next + r, first + d));
      }
      tile.template add_product<Fp32Words, kPitch, 1, kPanel>(
          &b_->staged[0][d], &b_->x[t / kPanel][d][t % kPanel], min(kStep, depth - d));
    }
    tile.each([&](F32 sum, int r, int lane) PK_INLINE_LAMBDA {
      float* const total = &b_->sums[n + r][t + lane];
      store(total, load(total) + sum);
    });
  }

  void write_sums() {
    for (int t = 0; t < token_count(); t += kLanes) {
      for (int n = 0; n < output_count(); n += kLanes) {
        transpose_square(&b_->staged[0][n], kPitch, &b_->sums[n][t], kTokens);
      }
      for (int i = 0; i < min(kLanes, token_count() - t); ++i) {
        write_row(row_of(out_, 1, tokens_.begin + t + i, outputs_.begin), b_->staged[i],
                  output_count());
      }
    }
  }

  const pk_tensor& x_;
  const Weights weights_;
  const pk_tensor bias_;
  const pk_tensor& out_;
  Buffers* const b_;
  Range tokens_ = {};  // of the present task
  Range outputs_ = {};
};

}  // namespace pk::PK_ISA
