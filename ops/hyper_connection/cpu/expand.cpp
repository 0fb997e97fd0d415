// One pass over the streams, a run of channels at a time: the update is staged as one stream more,
// and each output is a weighted sum of the staged rows. Workers take even shares of the tokens.
#include "../../runtime/cpu/simd/rows.h"
#include "../../runtime/cpu/work.h"
#include "../abi.h"

namespace pk::PK_ISA {
namespace {

constexpr int kChannels = 256;
constexpr int kVectors = 4;

struct alignas(kCacheLine) Buffers {
  float staged[PK_MOST_STREAMS + 1][kChannels];
  float weights[PK_MOST_STREAMS + 1][round_up(PK_MOST_STREAMS, kPairLanes)];
  float sums[kChannels];
};

class Expand {
 public:
  Expand(const pk_hyper_expand_args& args, Arena& arena)
      : a_(args), streams_(args.out.shape[1]), b_(arena.take<Buffers>()) {}

  // About 10 us of work for each.
  int64_t most_workers() const { return a_.out.shape[0] * streams_ * a_.out.shape[2] >> 15; }

  void run(const Worker& worker) {
    const Range tokens = share_of(a_.out.shape[0], worker);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      for (int i = 0; i <= streams_; ++i) {
        const Row weights = i < streams_ ? row_of(a_.comb, 2, token, i) : row_of(a_.post, 1, token);
        read_row(b_->weights[i], weights, streams_);
      }
      for (int64_t at = 0; at < a_.out.shape[2]; at += kChannels) mix(token, at);
    }
  }

 private:
  PK_INLINE void mix(int64_t token, int64_t first) {
    Buffers& b = *b_;
    const int count = min<int64_t>(kChannels, a_.out.shape[2] - first), n = streams_;
    const int read = round_up(count, kPairLanes), padded = round_up(count, kVectors * kLanes);
    for (int i = 0; i <= n; ++i) {
      const Row row =
          i < n ? row_of(a_.streams, 2, token, i, first) : row_of(a_.update, 1, token, first);
      read_row(b.staged[i], row, count);
      if (read < padded) zero(b.staged[i] + read, padded - read);
    }
    for (int j = 0; j < n; ++j) {
      for (int at = 0; at < count; at += kVectors * kLanes) {
        F32 sums[kVectors] = {};
        for (int i = 0; i <= n; ++i) {
          PK_UNROLL for (int v = 0; v < kVectors; ++v) {
            sums[v] = fma(splat(b.weights[i][j]), load(b.staged[i] + at + v * kLanes), sums[v]);
          }
        }
        PK_UNROLL for (int v = 0; v < kVectors; ++v) store(b.sums + at + v * kLanes, sums[v]);
      }
      write_row(row_of(a_.out, 2, token, j, first), b.sums, count);
    }
  }

  const pk_hyper_expand_args& a_;
  const int streams_;
  Buffers* const b_;
};

}  // namespace

extern const Kernel<pk_hyper_expand_args> kHyperExpand =
    kernel_of<Expand, pk_hyper_expand_args>(false);

}  // namespace pk::PK_ISA
