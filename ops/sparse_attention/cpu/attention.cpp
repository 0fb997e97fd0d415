// Sparse attention. Queries see different rows, but a query's heads all see the same, so a task is
// one query and up to 64 heads, and its products are matrix products.
//
// The task's rows are gathered a block at a time. For each block, with heads along the lanes, and
// peak the largest of the sink and the logits so far:
//   weights[r][h] = exp(scale * rows[r] . q[h] - peak[h])
//   sums[h] = fade[h] * sums[h] + sum(r) weights[r][h] * rows[r]
// where fade is how much the peak's rise shrinks what came before. No step mixes heads, so a head's
// bits do not depend on how they are grouped. With BF16 dot products, the weights are rounded to
// bf16 for the second product, as a tensor core's are.
#include "../../runtime/cpu/simd/exp2.h"
#include "../../runtime/cpu/simd/words.h"
#include "../../runtime/sequences.h"
#include "../abi.h"

namespace pk::PK_ISA {
namespace {

// validate.h refuses larger heads.
constexpr int kMaxHeadSize = 512;
// An odd number of cache lines, so that the rows of a tile fall in different cache sets.
constexpr int kPitch = kMaxHeadSize + 16;
constexpr int kPanel = kTileVectors * kLanes;
// With these, a task's three large buffers fit in half a MiB of L2.
constexpr int kHeads = 64;
// A multiple of every level's register tile, and in pairs of AMX's tile.
constexpr int kBlockRows = 96;
constexpr int kWeightPitch = kBlockRows + 16;

struct alignas(kCacheLine) Buffers {
  float q[kHeads / kPanel][kMaxHeadSize][kPanel];  // transposed
  float rows[kBlockRows][kPitch];
  float weights[kBlockRows][kHeads];
  float by_head[kHeads][kWeightPitch];  // the weights, as words
  float sums[kHeads][kPitch];
  float peak[kHeads];
  float total[kHeads];  // the denominator, over exp(peak)
  float fade[kHeads];
};

// The rows that one query sees, in order.
class VisibleRows {
 public:
  VisibleRows(const pk_sparse_attention_args& a, int64_t query)
      : a_(a), query_(query), window_(range_at(a.window, query, a.kv.shape[0])) {
    if (a.indices.dtype != PK_ABSENT) chosen_ = {0, 0, a.indices.shape[1]};
    if (a.entry_range.dtype != PK_ABSENT) {
      chosen_ = range_at(a.entry_range, query, a.entries.shape[0]);
    }
  }

  // Writes the addresses of up to a block more, and returns how many.
  int next_block(char** to) {
    int count = 0;
    for (; count < kBlockRows && window_.length; ++window_.first, --window_.length) {
      if (a_.kv_valid.dtype == PK_ABSENT || index_at(a_.kv_valid, window_.first)) {
        to[count++] = row_of(a_.kv, 1, window_.first).data;
      }
    }
    for (; count < kBlockRows && chosen_.length; ++chosen_.first, --chosen_.length) {
      const int64_t row = a_.indices.dtype == PK_ABSENT
                              ? chosen_.first
                              : index_at(a_.indices, query_, chosen_.first);
      if (row >= 0 && row < a_.entries.shape[0]) to[count++] = row_of(a_.entries, 1, row).data;
    }
    return count;
  }

 private:
  const pk_sparse_attention_args& a_;
  const int64_t query_;
  Span window_;
  Span chosen_ = {};  // columns of `indices`, or else rows of `entries`
};

template <class Words>
class AttentionJob {
 public:
  AttentionJob(const pk_sparse_attention_args& args, Arena& arena)
      : a_(args),
        size_(args.q.shape[2]),
        depth_(ceil_div(size_, Words::kValues)),
        b_(arena.take<Buffers>()) {}

  // A panel of heads on a window of rows is tens of microseconds.
  int64_t most_workers() const {
    return min(a_.q.shape[0] * ceil_div(a_.q.shape[1], kPanel),
               a_.q.shape[0] * a_.q.shape[1] * size_ >> 12);
  }

  void run(const Worker& worker) {
    const int64_t queries = a_.q.shape[0], heads = a_.q.shape[1];
    // Decode has too few queries to go round.
    const int64_t step = queries < worker.count ? kHeads / 2 : kHeads,
                  groups = ceil_div(heads, step);
    for (int64_t task; (task = claim_task(worker)) < queries * groups;) {
      const int64_t first = task % groups * step;
      heads_ = min(step, heads - first);
      attend(task / groups, first);
    }
  }

 private:
  static constexpr bool kInPairs = Words::kValues == 2;

  void attend(int64_t query, int64_t first_head) {
    VisibleRows visible(a_, query);
    char* addresses[kBlockRows];
    int rows = visible.next_block(addresses);
    stage_queries(query, first_head);
    start_from_sinks(first_head);
    const bool sees_any = rows > 0;
    for (bool is_first = true; rows; is_first = false) {
      for (int r = 0; r < rows; ++r) {
        read_words<Words>(b_->rows[r], {addresses[r], a_.q.dtype, 1}, size_);
      }
      const int next_rows = visible.next_block(addresses);
      heads_ <= kLanes ? score<1>(rows, addresses, next_rows)
                       : score<kTileVectors>(rows, addresses, next_rows);
      exponentiate(rows);
      if constexpr (kInPairs) pair_rows(rows);
      accumulate(ceil_div(rows, Words::kValues), is_first);
      rows = next_rows;
    }
    for (int h = 0; h < heads_; ++h) {
      const Row out = row_of(a_.out, 2, query, first_head + h);
      if (!sees_any) {
        zero_row(out, size_);
        continue;
      }
      const float inverse = 1 / b_->total[h];
      for (float* at = b_->sums[h]; at < b_->sums[h] + size_; at += kPairLanes) {
        const Pair sums = kInPairs ? zip(load_halves(at)) : load_halves(at);
        store_halves(at, {sums.first * inverse, sums.second * inverse});
      }
      write_row(out, b_->sums[h], size_);
    }
  }

  // Through `sums`, which is free until the first block.
  void stage_queries(int64_t query, int64_t first_head) {
    for (int first = 0; first < round_up(heads_, heads_ <= kLanes ? kLanes : kPanel);
         first += kLanes) {
      for (int h = 0; h < kLanes; ++h) {
        if (first + h < heads_) {
          read_words<Words>(b_->sums[h], row_of(a_.q, 2, query, first_head + first + h), size_);
        } else {
          zero(b_->sums[h], round_up(size_, kLanes));
        }
      }
      for (int d = 0; d < depth_; d += kLanes) {
        transpose_square(&b_->q[first / kPanel][d][first % kPanel], kPanel, &b_->sums[0][d],
                         kPitch);
      }
    }
  }

  void start_from_sinks(int64_t first_head) {
    read_row(b_->peak, row_of(a_.sinks, 0, first_head), heads_);
    for (int h = 0; h < heads_; h += kLanes) {
      // Finite, so that the difference of two peaks is a number.
      const F32 sink = load(b_->peak + h), largest = splat(__FLT_MAX__);
      const F32 peak = sink > largest ? largest : sink < -largest ? -largest : sink;
      store(b_->peak + h, peak);
      store(b_->total + h, sink < -largest ? F32{} : sink == sink ? splat(1) : sink);
    }
  }

  // Meanwhile it asks for the next block's rows, which lie anywhere in memory.
  template <int kVectors>
  void score(int rows, char* const* next, int next_rows) {
    const float scale = a_.scale;
    if (rows % 2) zero(b_->rows[rows], round_up(depth_, kLanes));
    for (int h = 0; h < heads_; h += kPanel) {
      multiply_panel<Words, kVectors>(
          b_->rows[0], kPitch, b_->q[h / kPanel][0], kPanel, round_up(rows, 2), depth_,
          [&](auto& tile, int64_t row) PK_INLINE_LAMBDA {
            for (int64_t r = row; h == 0 && r < min<int64_t>(row + tile.kRows, next_rows); ++r) {
              prefetch(next[r], size_ * element_bytes(a_.q.dtype));
            }
            tile.each([&](F32 logit, int r, int lane) PK_INLINE_LAMBDA {
              store(&b_->weights[row + r][h + lane], logit * scale);
            });
          });
    }
  }

  void exponentiate(int rows) {
    for (int h = 0; h < heads_; h += kLanes) {
      const F32 before = load(b_->peak + h);
      F32 peak = before, total = {};
      for (int r = 0; r < rows; ++r) peak = max(load(&b_->weights[r][h]), peak);
      for (int r = 0; r < rows; ++r) {
        const F32 weight = exp_of_negative(load(&b_->weights[r][h]) - peak);
        store(&b_->weights[r][h], weight);
        total += weight;
      }
      const F32 fade = exp_of_negative(before - peak);
      store(b_->peak + h, peak);
      store(b_->fade + h, fade);
      store(b_->total + h, fma(load(b_->total + h), fade, total));
    }
  }

  // The second product sums over rows, so a word must hold two rows' values. Each pair of rows
  // replaces the first of them, with a vector of even columns and then one of odd columns.
  void pair_rows(int rows) {
    for (int r = 0; r < rows; r += 2) {
      for (int h = 0; h < heads_; h += kLanes) {
        const F32 second = r + 1 < rows ? load(&b_->weights[r + 1][h]) : F32{};
        store(&b_->weights[r][h], pack_bf16({load(&b_->weights[r][h]), second}));
      }
      // Backwards, because the row doubles in place.
      for (int d = round_up(depth_, kLanes) - kLanes; d >= 0; d -= kLanes) {
        const U32 first = load<U32>(&b_->rows[r][d]), second = load<U32>(&b_->rows[r + 1][d]);
        store(&b_->rows[r][2 * d], low_halves(first, second));
        store(&b_->rows[r][2 * d + kLanes], high_halves(first, second));
      }
    }
  }

  // A panel of the rows stays in L1 for all heads.
  void accumulate(int depth, bool is_first) {
    for (int h = 0; h < heads_; h += kLanes) {
      for (int d = 0; d < depth; d += kLanes) {
        transpose_square(&b_->by_head[h][d], kWeightPitch, &b_->weights[d * Words::kValues][h],
                         Words::kValues * kHeads);
      }
    }
    for (int column = 0; column < size_; column += kPanel) {
      multiply_panel<Words>(
          b_->by_head[0], kWeightPitch, &b_->rows[0][column], Words::kValues * kPitch,
          round_up(heads_, 2), depth, [&](auto& tile, int64_t head) PK_INLINE_LAMBDA {
            tile.each([&](F32 sum, int h, int lane) PK_INLINE_LAMBDA {
              float* at = &b_->sums[head + h][column + lane];
              store(at, is_first ? sum : fma(load(at), splat(b_->fade[head + h]), sum));
            });
          });
    }
  }

  const pk_sparse_attention_args& a_;
  const int size_;
  const int depth_;  // the size in words
  Buffers* const b_;
  int heads_ = 0;  // of the present task
};

}  // namespace

extern const Kernel<pk_sparse_attention_args> kSparseAttention =
    kernel_by_words<AttentionJob, pk_sparse_attention_args, true>();

}  // namespace pk::PK_ISA
