// A task is a vector of tokens, which lie along the lanes. So the projection is broadcast a value
// at a time, and the gates and Sinkhorn's iterations need no shuffle. The norm is applied after the
// projection, as one factor for each token. A second pass, from cache, sums the gated streams.
#include "../../runtime/cpu/simd/exp2.h"
#include "../../runtime/cpu/simd/matmul.h"
#include "../../runtime/cpu/simd/rows.h"
#include "../../runtime/cpu/simd/sigmoid.h"
#include "../../runtime/cpu/work.h"
#include "../abi.h"

namespace pk::PK_ISA {
namespace {

// Eight sums cover the latency of two FMA pipes, and four streams make three such tiles.
constexpr int kRows = 8;
constexpr int kMostLogits = PK_MOST_STREAMS * (PK_MOST_STREAMS + 2);
// The staged rows and their transpose stay in L1.
constexpr int kDepth = 256;
constexpr int kPitch = kDepth + 16;

struct alignas(kCacheLine) Buffers {
  float staged[max(kLanes, kRows)][kPitch];
  float x[kDepth][kLanes];
  F32 logits[kMostLogits];
  float base[round_up(kMostLogits, kPairLanes)];
  float scale[kPairLanes];
};

// There are more rows under way than the hardware's prefetcher follows.
PK_INLINE void stage(float* to, Row row, int depth) {
  const int64_t bytes = depth * element_bytes(row.dtype);
  read_row(to, row, depth);
  prefetch(row.data + bytes, bytes);
}

class Collapse {
 public:
  Collapse(const pk_hyper_collapse_args& args, Arena& arena)
      : a_(args),
        streams_(args.streams.shape[1]),
        logits_(args.projection.shape[0]),
        width_(args.streams.shape[2]),
        b_(arena.take<Buffers>()) {}

  int64_t most_workers() const {
    return min(ceil_div(a_.out.shape[0], kLanes), a_.out.shape[0] * streams_ * width_ >> 14);
  }

  void run(const Worker& worker) {
    read_row(b_->base, row_of(a_.base, 0, 0), logits_);
    read_row(b_->scale, row_of(a_.scale, 0, 0), a_.scale.shape[0]);
    for (int64_t first; (first = claim_task(worker) * kLanes) < a_.out.shape[0];) {
      const int count = min<int64_t>(kLanes, a_.out.shape[0] - first);
      project(first, count);
      make_gates();
      if (logits_ > streams_) make_doubly_stochastic(b_->logits + 2 * streams_);
      for (int lane = 0; lane < count; ++lane) write_token(first + lane, lane);
    }
  }

 private:
  void project(int64_t first, int count) {
    Buffers& b = *b_;
    for (F32& logit : b.logits) logit = F32{};
    F32 squares = {};
    for (int stream = 0; stream < streams_; ++stream) {
      for (int64_t at = 0; at < width_; at += kDepth) {
        const int depth = min<int64_t>(kDepth, width_ - at);
        for (int lane = 0; lane < kLanes; ++lane) {
          if (lane >= count) {
            zero(b.staged[lane], round_up(depth, kLanes));
            continue;
          }
          stage(b.staged[lane], row_of(a_.streams, 2, first + lane, stream, at), depth);
        }
        squares += transpose(depth);
        for (int m = 0; m < logits_; m += kRows) add_tile(m, stream * width_ + at, depth);
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      squares[lane] = __builtin_sqrtf(squares[lane] / (streams_ * width_) + float(a_.norm_eps));
    }
    for (int m = 0; m < logits_; ++m) {
      const float scale = b.scale[min(m / streams_, 2)];
      b.logits[m] = fma(b.logits[m] / squares, splat(scale), splat(b.base[m]));
    }
  }

  // Returns each token's sum of squares.
  PK_INLINE F32 transpose(int depth) {
    F32 squares[4] = {};
    for (int d = 0; d < depth; d += kLanes) {
      transpose_square(b_->x[d], kLanes, &b_->staged[0][d], kPitch);
      PK_UNROLL for (int i = 0; i < kLanes; ++i) {
        squares[i % 4] = fma(load(b_->x[d + i]), load(b_->x[d + i]), squares[i % 4]);
      }
    }
    return (squares[0] + squares[1]) + (squares[2] + squares[3]);
  }

  PK_INLINE void add_tile(int first, int64_t column, int depth) {
    for (int r = 0; r < kRows; ++r) {
      stage(b_->staged[r], row_of(a_.projection, 1, min(first + r, logits_ - 1), column), depth);
    }
    Tile<kRows, 1> tile = {};
    tile.add_product<Fp32Words, kPitch, 1, kLanes>(b_->staged[0], b_->x[0], depth);
    tile.each([&](F32 sum, int r, int) PK_INLINE_LAMBDA { b_->logits[first + r] += sum; });
  }

  void make_gates() {
    for (int m = 0; m < min(logits_, 2 * streams_); ++m) {
      const F32 gate = sigmoid(b_->logits[m]);
      b_->logits[m] = m < streams_ ? gate + float(a_.eps) : 2 * gate;
    }
  }

  void make_doubly_stochastic(F32* comb) const {
    const int n = streams_;
    const float eps = a_.eps;
    const auto normalise = [&](int line_step, int step, float offset) PK_INLINE_LAMBDA {
      for (int line = 0; line < n; ++line) {
        F32* const values = comb + line * line_step;
        F32 total = {};
        for (int i = 0; i < n; ++i) total += values[i * step];
        const F32 factor = 1 / (total + offset);
        for (int i = 0; i < n; ++i) values[i * step] *= factor;
      }
    };
    for (F32* row = comb; row < comb + n * n; row += n) {
      F32 most = row[0];
      for (int i = 1; i < n; ++i) most = max(most, row[i]);
      for (int i = 0; i < n; ++i) row[i] = exp_of_negative(row[i] - most);
    }
    normalise(n, 1, 0);
    for (int i = 0; i < n * n; ++i) comb[i] += eps;
    normalise(1, n, eps);
    for (int64_t iteration = 1; iteration < a_.iterations; ++iteration) {
      normalise(n, 1, eps);
      normalise(1, n, eps);
    }
  }

  void write_token(int64_t token, int lane) {
    Buffers& b = *b_;
    if (logits_ > streams_) {
      for (int m = streams_; m < logits_; ++m) b.staged[0][m - streams_] = b.logits[m][lane];
      write_row(row_of(a_.mixing, 1, token), b.staged[0], logits_ - streams_);
    }
    for (int64_t at = 0; at < width_; at += kDepth) {
      const int depth = min<int64_t>(kDepth, width_ - at);
      float* const sums = b.x[0];
      for (int stream = 0; stream < streams_; ++stream) {
        read_row(b.staged[0], row_of(a_.streams, 2, token, stream, at), depth);
        const F32 gate = splat(b.logits[stream][lane]);
        for (int d = 0; d < depth; d += kLanes) {
          store(sums + d, fma(gate, load(b.staged[0] + d), stream ? load(sums + d) : F32{}));
        }
      }
      write_row(row_of(a_.out, 1, token, at), sums, depth);
    }
  }

  const pk_hyper_collapse_args& a_;
  const int streams_, logits_;
  const int64_t width_;
  Buffers* const b_;
};

}  // namespace

extern const Kernel<pk_hyper_collapse_args> kHyperCollapse =
    kernel_of<Collapse, pk_hyper_collapse_args>(true);

}  // namespace pk::PK_ISA
