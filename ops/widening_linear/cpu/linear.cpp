// A matmul on weights of any float dtype. Many tokens take the staged one. For a few, as in decode,
// the inputs lie along the lanes, and each weight is used as it arrives from memory.
#include "../../runtime/cpu/staged_linear.h"
#include "../abi.h"

namespace pk::PK_ISA {
namespace {

struct FloatWeights {
  static constexpr int kBlock = 1;
  static constexpr int kLineValues = kCacheLine / 2;

  static void reorder(float*, int) {}
  PK_INLINE void widen(float* to, int64_t row, int64_t first, int count) const {
    read_row(to, row_of(weight, 1, row, first), count);
  }
  PK_INLINE const char* address(int64_t row, int64_t at) const {
    return row_of(weight, 1, row, at).data;
  }

  pk_tensor weight;
};

struct LinearJob : StagedLinear<FloatWeights> {
  LinearJob(const pk_widening_linear_args& a, Arena& arena)
      : StagedLinear(a.x, {a.weight}, a.bias, a.out, arena) {}
};

constexpr int kFewTokens = 4;

template <class T, bool kEvenOdd>
class DirectJob {
 public:
  DirectJob(const pk_widening_linear_args& args, Arena& arena)
      : a_(args),
        inputs_(args.x.shape[1]),
        pitch_(round_up(inputs_, kPairLanes)),
        x_(arena.take(args.x.shape[0] * pitch_)) {}

  // About 10 us of work for each.
  int64_t most_workers() const { return a_.out.shape[1] * inputs_ >> 16; }

  void run(const Worker& worker) {
    const int64_t tokens = a_.x.shape[0], outputs = a_.out.shape[1];
    for (int t = 0; t < tokens; ++t) read_row(x_ + t * pitch_, row_of(a_.x, 1, t), inputs_);
    for (float* at = x_; kEvenOdd && at < x_ + tokens * pitch_; at += kPairLanes) {
      store_halves(at, load_even_odd(at));
    }
    // Even shares, so that each worker reads one long run of memory.
    const Range tasks = share_of(tokens ? ceil_div(outputs, kTaskRows) : 0, worker);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const int64_t first = task * kTaskRows, count = min<int64_t>(kTaskRows, outputs - first);
      float sums[kFewTokens][kTaskRows] = {};
      for (int t = 0; a_.bias.dtype != PK_ABSENT && t < tokens; ++t) {
        read_row(sums[t], row_of(a_.bias, 0, first), count);
      }
      for (int n = 0; n < count; n += kRows) {
        const T* rows[kRows];
        for (int r = 0; r < kRows; ++r) {
          const int64_t row = min(first + n + r, outputs - 1);
          rows[r] = reinterpret_cast<const T*>(row_of(a_.weight, 1, row).data);
        }
        int t = 0;
        for (; t + 2 <= tokens; t += 2) multiply<2>(rows, x_ + t * pitch_, &sums[t][n]);
        if (t < tokens) multiply<1>(rows, x_ + t * pitch_, &sums[t][n]);
      }
      for (int t = 0; t < tokens; ++t) write_row(row_of(a_.out, 1, t, first), sums[t], count);
    }
  }

 private:
  static constexpr int kRows = 4, kTaskRows = 32;

  template <int kTokens>
  PK_INLINE void multiply(const T* const (&rows)[kRows], const float* x, float* sums) const {
    F32 totals[kRows][kTokens] = {};
    const auto add = [&](int r, const T* from, int64_t at) PK_INLINE_LAMBDA {
      const Pair w = kEvenOdd ? load_even_odd(from) : load_halves(from);
      PK_UNROLL for (int t = 0; t < kTokens; ++t) {
        const Pair inputs = load_halves(x + t * pitch_ + at);
        totals[r][t] = fma(w.second, inputs.second, fma(w.first, inputs.first, totals[r][t]));
      }
    };
    const int64_t ahead = kRows * a_.weight.stride[0];
    int64_t at = 0;
    for (; at + kPairLanes <= inputs_; at += kPairLanes) {
      PK_UNROLL for (int r = 0; r < kRows; ++r) {
        prefetch_line(rows[r] + ahead + at);
        add(r, rows[r] + at, at);
      }
    }
    PK_UNROLL for (int r = 0; r < kRows; ++r) {
      if (at < inputs_) {
        T last[kPairLanes] = {};
        __builtin_memcpy(last, rows[r] + at, (inputs_ - at) * sizeof(T));
        add(r, last, at);
      }
      PK_UNROLL for (int t = 0; t < kTokens; ++t) sums[t * kTaskRows + r] += sum(totals[r][t]);
    }
  }

  const pk_widening_linear_args& a_;
  const int64_t inputs_, pitch_;
  float* const x_;
};

using Args = pk_widening_linear_args;

Kernel<Args> kernel_for(const Args& a) {
  // The limit on K bounds the copy of x.
  if (a.x.shape[0] <= kFewTokens && a.x.shape[1] <= 1 << 16 && a.weight.stride[1] == 1) {
    if (a.weight.dtype == PK_BFLOAT16) return kernel_of<DirectJob<Bf16, true>, Args>(false);
    if (a.weight.dtype == PK_FLOAT16) return kernel_of<DirectJob<F16, false>, Args>(false);
  }
  return kernel_of<LinearJob, Args>(false);
}

}  // namespace

extern const Kernel<Args> kWideningLinear = {
    [](const Args& a) { return kernel_for(a).plan(a); },
    [](const Args& a, const Worker& worker) { kernel_for(a).work(a, worker); }, false};

}  // namespace pk::PK_ISA
