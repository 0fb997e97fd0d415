// The gated norm's backward pass, a row at a time in fp32. With n = x * rsqrt(mean(x^2) + eps), w
// the weight with its offset, and h = dy * silu(gate):
//   dgate = dy n w silu'(gate),  dw = sum(h n),  dx = rsqrt(...) * (h w - n mean(h w n)).
// A task is a block of rows, with its own sum for the weight.
#include "../../runtime/cpu/partial_sums.h"
#include "../../runtime/cpu/simd/silu_slope.h"
#include "../abi.h"

namespace pk::PK_ISA {
namespace {

// About 20 us of work, unless that makes so many blocks that adding their sums would show.
constexpr int64_t kBlockElements = 1 << 15;
constexpr int64_t kMostBlocks = 128;

PK_INLINE Sloped sigmoid_with_slope(F32 x) {
  const F32 s = sigmoid(x);
  return {s, s * (1 - s)};
}

class NormBackward {
 public:
  NormBackward(const pk_gated_norm_backward_args& args, Arena& arena)
      : a_(args),
        rows_(args.x.shape[0]),
        width_(args.x.shape[1]),
        padded_(rows_ ? round_up(width_, kPairLanes) : 0),
        block_rows_(max(ceil_div(kBlockElements, width_), ceil_div(rows_, kMostBlocks))),
        blocks_(ceil_div(rows_, block_rows_)),
        normalises_(args.weight.dtype != PK_ABSENT),
        weights_(arena.take(padded_)),
        x_(arena.take(padded_)),
        gate_(arena.take(padded_)),
        grad_(arena.take(padded_)),
        block_sums_(arena.share(normalises_ ? blocks_ * padded_ : 0)) {}

  int64_t most_workers() const { return blocks_; }

  void run(const Worker& worker) {
    if (normalises_ && rows_) {
      read_row(weights_, row_of(a_.weight, 0, 0), width_);
      for (int64_t c = 0; c < padded_; ++c) weights_[c] += float(a_.weight_offset);
    }
    const auto task = [&](int64_t block) {
      const bool gates = a_.gate.dtype != PK_ABSENT;
      if (normalises_) return gates ? run_block<true, true>(block) : run_block<true, false>(block);
      gates ? run_block<false, true>(block) : run_block<false, false>(block);
    };
    run_tasks(worker, blocks_, task, [&] {
      if (normalises_)
        write_sum(row_of(a_.grad_weight, 0, 0), block_sums_, blocks_, padded_, width_);
    });
  }

 private:
  template <bool kNormalises, bool kGates>
  void run_block(int64_t block) const {
    float* sums = kNormalises ? block_sums_ + block * padded_ : nullptr;
    if (kNormalises) zero(sums, padded_);
    for (int64_t row = block * block_rows_; row < min(rows_, (block + 1) * block_rows_); ++row) {
      read_row(x_, row_of(a_.x, 1, row), width_);
      read_row(grad_, row_of(a_.grad_out, 1, row), width_);
      if (kGates) read_row(gate_, row_of(a_.gate, 1, row), width_);
      compute_row<kNormalises, kGates>(x_, gate_, grad_, sums);
      write_row(row_of(a_.grad_x, 1, row), grad_, width_);
      if (kGates) write_row(row_of(a_.grad_gate, 1, row), gate_, width_);
    }
  }

  // Leaves x's gradient in `grad`, and the gate's in `gate`.
  template <bool kNormalises, bool kGates>
  PK_INLINE void compute_row(const float* x, float* gate, float* grad, float* sums) const {
    const int64_t padded = padded_;
    const float* weights = weights_;
    const bool is_sigmoid = a_.sigmoid;
    F32 squares = {}, along = {};
    for (int64_t c = 0; kNormalises && c < padded; c += kLanes) {
      squares = fma(load(x + c), load(x + c), squares);
    }
    const float factor =
        kNormalises ? 1 / __builtin_sqrtf(sum(squares) / width_ + float(a_.eps)) : 1;
    for (int64_t c = 0; c < padded; c += kLanes) {
      const F32 unit = load(x + c) * factor, weight = kNormalises ? load(weights + c) : splat(1);
      F32 h = load(grad + c);
      if constexpr (kGates) {
        const F32 raw = load(gate + c);
        const Sloped open = is_sigmoid ? sigmoid_with_slope(raw) : silu_with_slope(raw);
        store(gate + c, h * open.slope * (unit * weight));
        h *= open.value;
      }
      store(grad + c, h * weight);
      if constexpr (kNormalises) {
        store(sums + c, fma(h, unit, load(sums + c)));
        along = fma(h * weight, unit, along);
      }
    }
    const F32 removed = splat(-sum(along) / width_ * factor);
    for (int64_t c = 0; kNormalises && c < padded; c += kLanes) {
      store(grad + c, fma(load(x + c), removed, load(grad + c)) * factor);
    }
  }

  const pk_gated_norm_backward_args& a_;
  const int64_t rows_;
  const int64_t width_;
  const int64_t padded_;
  const int64_t block_rows_;
  const int64_t blocks_;
  const bool normalises_;
  float* const weights_;
  float* const x_;
  float* const gate_;
  float* const grad_;
  float* const block_sums_;
};

}  // namespace

extern const Kernel<pk_gated_norm_backward_args> kGatedNormBackward =
    kernel_of<NormBackward, pk_gated_norm_backward_args>(true);

}  // namespace pk::PK_ISA
