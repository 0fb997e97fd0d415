// A matmul for few tokens and 16-bit weights, where widening the whole weight would cost more than
// the product.
//
// Tokens lie along the lanes, so only x is transposed. A tile's rows of the weight are widened into
// L1 and broadcast from there, while the next tile's are fetched. A task is a block of tokens by a
// block of outputs, and each sum runs over K in order, whatever the blocks.
#include "../../runtime/cpu/simd/matmul.h"
#include "../../runtime/cpu/simd/rows.h"
#include "../../runtime/cpu/work.h"
#include "../abi.h"

namespace pk::PK_ISA {
namespace {

constexpr int kPanel = kTileVectors * kLanes;
// A tile's rows of this length take half of L1.
constexpr int kDepth = 512;
// An odd number of cache lines, so that those rows fall in different cache sets.
constexpr int kPitch = kDepth + 16;
// The blocks of x and of the sums take 256 KiB of L2 each.
constexpr int kTokens = 128;
constexpr int kOutputs = 512;

struct alignas(kCacheLine) Buffers {
  float staged[kLanes > kTileRows ? kLanes : kTileRows][kPitch];
  float x[kTokens / kPanel][kDepth][kPanel];
  float sums[kOutputs][kTokens];
};

class LinearJob {
 public:
  LinearJob(const pk_widening_linear_args& args, Arena& arena)
      : a_(args), b_(arena.take<Buffers>()) {}

  // About 10 us of work for each.
  int64_t most_workers() const { return a_.weight.shape[0] * a_.weight.shape[1] >> 15; }

  void run(const Worker& worker) {
    const int64_t tokens = a_.out.shape[0], outputs = a_.out.shape[1];
    if (tokens == 0 || outputs == 0) return;
    const int64_t blocks = round_up(ceil_div(outputs, kOutputs), worker.count);
    const int64_t step = round_up(ceil_div(outputs, blocks), kLanes),
                  runs = ceil_div(tokens, kTokens);
    for (int64_t task; (task = claim_task(worker)) < ceil_div(outputs, step) * runs;) {
      const int64_t token = task % runs * kTokens, output = task / runs * step;
      tokens_ = {token, min(token + kTokens, tokens)};
      outputs_ = {output, min(output + step, outputs)};
      start_from_bias();
      for (int64_t first = 0; first < a_.x.shape[1]; first += kDepth) {
        const int depth = min<int64_t>(kDepth, a_.x.shape[1] - first);
        transpose_x(first, depth);
        multiply(first, depth);
      }
      write_sums();
    }
  }

 private:
  int token_count() const { return tokens_.end - tokens_.begin; }
  int output_count() const { return outputs_.end - outputs_.begin; }

  void start_from_bias() {
    float* const bias = b_->staged[0];
    zero(bias, kOutputs);
    if (a_.bias.dtype != PK_ABSENT)
      read_row(bias, row_of(a_.bias, 0, outputs_.begin), output_count());
    for (int n = 0; n < round_up(output_count(), kLanes); ++n) {
      for (int t = 0; t < token_count(); t += kLanes) store(&b_->sums[n][t], splat(bias[n]));
    }
  }

  void transpose_x(int64_t first, int depth) {
    for (int t = 0; t < token_count(); t += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        const int64_t token = min(tokens_.begin + t + i, tokens_.end - 1);
        read_row(b_->staged[i], row_of(a_.x, 1, token, first), depth);
      }
      for (int d = 0; d < depth; d += kLanes) {
        transpose_square(&b_->x[t / kPanel][d][t % kPanel], kPanel, &b_->staged[0][d], kPitch);
      }
    }
  }

  void multiply(int64_t first, int depth) {
    for_row_tiles(round_up(output_count(), 2), [&](auto height, int64_t n) PK_INLINE_LAMBDA {
      constexpr int kRows = decltype(height)::value;
      const auto weights = [&](int64_t row) {
        return row_of(a_.weight, 1, min(outputs_.begin + row, outputs_.end - 1), first);
      };
      for (int r = 0; r < kRows; ++r) read_row(b_->staged[r], weights(n + r), depth);
      int t = 0;
      for (; token_count() - t > kPanel - kLanes; t += kPanel) {
        add_tile<kRows, kTileVectors>(n, t, depth, t ? Row{} : weights(n + kRows));
      }
      for (; t < token_count(); t += kLanes)
        add_tile<kRows, 1>(n, t, depth, t ? Row{} : weights(n + kRows));
    });
  }

  // A line of each of the next rows is asked for at a time, so that no request waits for another.
  template <int kRows, int kVectors>
  PK_INLINE void add_tile(int64_t n, int t, int depth, Row next) {
    constexpr int kStep = kCacheLine / 2;
    Tile<kRows, kVectors> tile;
    tile.each([&](F32& sum, int r, int lane)
                  PK_INLINE_LAMBDA { sum = load(&b_->sums[n + r][t + lane]); });
    const int64_t row_bytes = a_.weight.stride[0] * element_bytes(next.dtype);
    for (int d = 0; d < depth; d += kStep) {
      if (next.data) {
        PK_UNROLL for (int r = 0; r < kRows; ++r) prefetch_line(next.data + r * row_bytes + 2 * d);
      }
      tile.template add_product<Fp32Words, kPitch, 1, kPanel>(
          &b_->staged[0][d], &b_->x[t / kPanel][d][t % kPanel], min(kStep, depth - d));
    }
    tile.each([&](F32 sum, int r, int lane)
                  PK_INLINE_LAMBDA { store(&b_->sums[n + r][t + lane], sum); });
  }

  void write_sums() {
    for (int t = 0; t < token_count(); t += kLanes) {
      for (int n = 0; n < output_count(); n += kLanes) {
        transpose_square(&b_->staged[0][n], kPitch, &b_->sums[n][t], kTokens);
      }
      for (int i = 0; i < min(kLanes, token_count() - t); ++i) {
        write_row(row_of(a_.out, 1, tokens_.begin + t + i, outputs_.begin), b_->staged[i],
                  output_count());
      }
    }
  }

  const pk_widening_linear_args& a_;
  Buffers* const b_;
  Range tokens_ = {};  // of the present task
  Range outputs_ = {};
};

}  // namespace

extern const Kernel<pk_widening_linear_args> kWideningLinear =
    kernel_of<LinearJob, pk_widening_linear_args>(false);

}  // namespace pk::PK_ISA
