// A matmul on FP4 or FP8 weights, which never exist wider than that outside L1.
//
// Many tokens take the staged matmul. For a few, as in decode, the inputs lie along the lanes: a
// weight is decoded in a register and used at once, and a block's sum is scaled, not its weights.
#include "../../runtime/cpu/staged_linear.h"
#include "../abi.h"
#include "formats.h"

namespace pk::PK_ISA {
namespace {

template <class Format>
struct PackedWeights {
  static constexpr int kBlock = kBlockVectors * kLanes;
  static constexpr int kBlockBytes = kBlock * Format::kBits / 8;
  static constexpr int kLineValues = kCacheLine * 8 / Format::kBits;

  static void reorder(float* x, int64_t count) {
    zero(x + count, round_up(count, kBlock) - count);
    for (int64_t at = 0; at < count; at += kBlock) unzip_block<Format::kRounds>(x + at);
  }

  static constexpr int64_t scales_size(int64_t count) {
    return ceil_div(count, Format::kScaleColumns) + 2 * kLanes;
  }

  PK_INLINE const uint8_t* address(int64_t row, int64_t at) const {
    return static_cast<const uint8_t*>(a.weight.data) + row * a.weight.stride[0] +
           at / (8 / Format::kBits);
  }

  PK_INLINE const uint8_t* scale_address(int64_t row, int64_t at) const {
    const int64_t index = row / Format::kScaleRows * a.scale.stride[0] + at / Format::kScaleColumns;
    return static_cast<const uint8_t*>(a.scale.data) +
           index * (a.scale.dtype == PK_FLOAT32 ? 4 : 1);
  }

  // The scales of `count` weights, and then finite ones for the zeros that fill their last block.
  PK_INLINE void read_scales(float* to, int64_t row, int64_t first, int64_t count) const {
    const uint8_t* from = scale_address(row, first);
    const int64_t size = ceil_div(count, Format::kScaleColumns);
    int64_t i = 0;
    if (a.scale.dtype == PK_FLOAT32) {
      for (; i < size; ++i) to[i] = load<float>(from + 4 * i);
    }
    for (; i + kLanes <= size; i += kLanes) store(to + i, e8m0(from + i));
    if (i < size) {
      uint8_t rest[kLanes] = {};
      for (int lane = 0; lane < size - i; ++lane) rest[lane] = from[i + lane];
      store(to + i, e8m0(rest));
    }
    store(to + size, F32{});
  }

  // Copies the last `count` weights of a row into a block of zeros.
  static PK_INLINE const uint8_t* pad(uint8_t (&block)[kBlockBytes], const uint8_t* from,
                                      int count) {
    __builtin_memset(block, 0, kBlockBytes);
    return static_cast<uint8_t*>(__builtin_memcpy(block, from, count * Format::kBits / 8));
  }

  PK_INLINE void widen(float* to, int64_t row, int64_t first, int count) const {
    float scales[scales_size(StagedLinear<PackedWeights>::kDepth)];
    read_scales(scales, row, first, count);
    prefetch_line(scale_address(row + kTileRows, first));
    for (int at = 0; at < count; at += kBlock) {
      uint8_t last[kBlockBytes];
      const uint8_t* block = address(row, first + at);
      const F32 scale = Format::lane_scales(scales + at / Format::kScaleColumns);
      Format::decode(count - at < kBlock ? pad(last, block, count - at) : block,
                     [&](int j, F32 w)
                         PK_INLINE_LAMBDA { store(to + at + j * kLanes, w * scale); });
    }
  }

  const pk_packed_linear_args& a;
};

// Beyond this many tokens, staging a row costs less than decoding it for each pair of them.
constexpr int kFewTokens = kLanes / 2;

template <class Format>
class DirectLinear {
 public:
  DirectLinear(const pk_packed_linear_args& args, Arena& arena)
      : a_(args),
        weights_{args},
        inputs_(args.x.shape[1]),
        pitch_(round_up(inputs_, kBlock)),
        scales_pitch_(Weights::scales_size(inputs_)),
        x_(arena.take(args.x.shape[0] * pitch_)),
        scales_(arena.take(kRows * scales_pitch_)) {}

  // About 10 us of work for each.
  int64_t most_workers() const { return a_.out.shape[1] * inputs_ >> 17; }

  void run(const Worker& worker) {
    const int64_t tokens = a_.x.shape[0], outputs = a_.out.shape[1];
    for (int t = 0; t < tokens; ++t) {
      read_row(x_ + t * pitch_, row_of(a_.x, 1, t), inputs_);
      Weights::reorder(x_ + t * pitch_, inputs_);
    }
    for (int64_t first; tokens && (first = claim_task(worker) * kTaskRows) < outputs;) {
      const int count = min<int64_t>(kTaskRows, outputs - first);
      float sums[kFewTokens][kTaskRows] = {};
      for (int n = 0; n < count; n += kRows) {
        const uint8_t* rows[kRows];
        for (int r = 0; r < kRows; ++r) {
          const int64_t row = min(first + n + r, outputs - 1);
          rows[r] = weights_.address(row, 0);
          weights_.read_scales(scales_ + r * scales_pitch_, row, 0, inputs_);
          prefetch(weights_.scale_address(row + 2 * kRows, 0), inputs_ / Format::kScaleColumns);
        }
        int t = 0;
        for (; t + 2 <= tokens; t += 2) multiply<2>(rows, x_ + t * pitch_, &sums[t][n]);
        if (t < tokens) multiply<1>(rows, x_ + t * pitch_, &sums[t][n]);
      }
      for (int t = 0; t < tokens; ++t) write_row(row_of(a_.out, 1, t, first), sums[t], count);
    }
  }

 private:
  using Weights = PackedWeights<Format>;
  static constexpr int kBlock = Weights::kBlock;
  // These rows share each load of x.
  static constexpr int kRows = kLanes == 16 ? 4 : 2;
  static constexpr int kTaskRows = 128;

  template <int kTokens>
  PK_INLINE void multiply(const uint8_t* const (&rows)[kRows], const float* x, float* sums) const {
    F32 totals[kRows][kTokens] = {};
    const auto add_block = [&](int r, const uint8_t* block, int64_t at) PK_INLINE_LAMBDA {
      F32 partial[kTokens];
      Format::decode(block, [&](int j, F32 w) PK_INLINE_LAMBDA {
        PK_UNROLL for (int t = 0; t < kTokens; ++t) {
          const F32 inputs = load(x + t * pitch_ + at + j * kLanes);
          partial[t] = j ? fma(w, inputs, partial[t]) : w * inputs;
        }
      });
      const F32 scale =
          Format::lane_scales(scales_ + r * scales_pitch_ + uint64_t(at) / Format::kScaleColumns);
      PK_UNROLL for (int t = 0; t < kTokens; ++t) totals[r][t] =
          fma(partial[t], scale, totals[r][t]);
    };
    const int64_t ahead = 2 * kRows * a_.weight.stride[0];
    int64_t at = 0, byte = 0;
    for (; at + kBlock <= inputs_; at += kBlock, byte += Weights::kBlockBytes) {
      PK_UNROLL for (int r = 0; r < kRows; ++r) {
        prefetch(rows[r] + ahead + byte, Weights::kBlockBytes);
        add_block(r, rows[r] + byte, at);
      }
    }
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      uint8_t last[Weights::kBlockBytes];
      if (at < inputs_) add_block(r, Weights::pad(last, rows[r] + byte, inputs_ - at), at);
      PK_UNROLL for (int t = 0; t < kTokens; ++t) sums[t * kTaskRows + r] = sum(totals[r][t]);
    }
  }

  const pk_packed_linear_args& a_;
  const Weights weights_;
  const int64_t inputs_, pitch_, scales_pitch_;
  float* const x_;
  float* const scales_;
};

template <class Format>
struct StagedJob : StagedLinear<PackedWeights<Format>> {
  StagedJob(const pk_packed_linear_args& a, Arena& arena)
      : StagedLinear<PackedWeights<Format>>(a.x, {a}, {}, a.out, arena) {}
};

using Args = pk_packed_linear_args;

Kernel<Args> kernel_for(const Args& a) {
  if (a.x.shape[0] <= kFewTokens) {
    return a.bits == 4 ? kernel_of<DirectLinear<Fp4>, Args>(false)
                       : kernel_of<DirectLinear<Fp8>, Args>(false);
  }
  return a.bits == 4 ? kernel_of<StagedJob<Fp4>, Args>(false)
                     : kernel_of<StagedJob<Fp8>, Args>(false);
}

}  // namespace

extern const Kernel<Args> kPackedLinear = {
    [](const Args& a) { return kernel_for(a).plan(a); },
    [](const Args& a, const Worker& worker) { kernel_for(a).work(a, worker); }, false};

}  // namespace pk::PK_ISA
