// A task is a run of one group's channels, which lie along the lanes. One pass over the group's
// rows keeps the biased gates and finds their maxima, and a second sums the weighted values.
#include "../../runtime/cpu/simd/exp2.h"
#include "../../runtime/cpu/simd/rows.h"
#include "../../runtime/cpu/work.h"
#include "../abi.h"

namespace pk::PK_ISA {
namespace {

// The gates of 128 rows take 256 KiB of L2.
constexpr int kChannels = 512;

struct alignas(kCacheLine) Buffers {
  float staged[kChannels], most[kChannels], weights[kChannels], sums[kChannels];
};

class SoftmaxPool {
 public:
  SoftmaxPool(const pk_softmax_pool_args& args, Arena& arena)
      : a_(args),
        rate_(args.bias.shape[0]),
        rows_(args.groups.shape[2]),
        width_(args.out.shape[2]),
        b_(arena.take<Buffers>()),
        gates_(arena.take(rows_ * kChannels)) {}

  // About 10 us of work for each.
  int64_t most_workers() const { return a_.out.shape[0] * a_.out.shape[1] * rows_ * width_ >> 14; }

  void run(const Worker& worker) {
    const int64_t groups = a_.out.shape[1], runs = ceil_div(width_, kChannels);
    const Range tasks = share_of(a_.out.shape[0] * groups * runs, worker);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      pool(task / runs / groups, task / runs % groups, task % runs * kChannels);
    }
  }

 private:
  void pool(int64_t sequence, int64_t group, int64_t first) {
    const int count = min<int64_t>(kChannels, width_ - first);
    const bool opens = static_cast<const char*>(
        a_.opens.data)[sequence * a_.opens.stride[0] + group * a_.opens.stride[1]];
    const int64_t first_row = opens ? rows_ - rate_ : 0;
    const auto channel = [&](int64_t row) { return first + (row < rate_ ? 0 : width_); };
    Buffers& b = *b_;
    for (int at = 0; at < count; at += kLanes) {
      store(b.most + at, splat(-__builtin_inff()));
      store(b.weights + at, F32{});
      store(b.sums + at, F32{});
    }
    for (int64_t row = first_row; row < rows_; ++row) {
      float* const gates = gates_ + row * kChannels;
      const Row values = row_of(a_.groups, 3, sequence, group, row, channel(row));
      prefetch(values.data, count * element_bytes(values.dtype));
      read_row(gates, row_of(a_.groups, 3, sequence, group, row, a_.bias.shape[1] + channel(row)),
               count);
      read_row(b.staged, row_of(a_.bias, 1, row % rate_, channel(row)), count);
      for (int at = 0; at < count; at += kLanes) {
        const F32 gate = load(gates + at) + load(b.staged + at);
        store(gates + at, gate);
        store(b.most + at, max(gate, load(b.most + at)));
      }
    }
    for (int64_t row = first_row; row < rows_; ++row) {
      const float* const gates = gates_ + row * kChannels;
      read_row(b.staged, row_of(a_.groups, 3, sequence, group, row, channel(row)), count);
      for (int at = 0; at < count; at += kLanes) {
        const F32 weight = exp_of_negative(load(gates + at) - load(b.most + at));
        store(b.weights + at, load(b.weights + at) + weight);
        store(b.sums + at, fma(weight, load(b.staged + at), load(b.sums + at)));
      }
    }
    for (int at = 0; at < count; at += kLanes) {
      store(b.staged + at, load(b.sums + at) / load(b.weights + at));
    }
    write_row(row_of(a_.out, 2, sequence, group, first), b.staged, count);
  }

  const pk_softmax_pool_args& a_;
  const int64_t rate_, rows_, width_;
  Buffers* const b_;
  float* const gates_;
};

}  // namespace

extern const Kernel<pk_softmax_pool_args> kSoftmaxPool =
    kernel_of<SoftmaxPool, pk_softmax_pool_args>(true);

}  // namespace pk::PK_ISA
