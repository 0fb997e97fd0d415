// The indexer. A task is a few neighbouring queries, which choose among nearly the same keys.
//
// Keys are taken a panel at a time, transposed so that they lie along the lanes, and every query of
// the task is scored on the panel while it is in L1. A lane sums over D and then over the heads, in
// order, so a score's bits depend on nothing but its query and key. No score is stored unless it
// may be among the best.
#include "../../runtime/cpu/simd/words.h"
#include "../../runtime/sequences.h"
#include "../abi.h"
#include "leaders.h"

namespace pk::PK_ISA {
namespace {

// validate.h refuses larger heads.
constexpr int kMaxHeadSize = 512;
constexpr int kPitch = kMaxHeadSize + 16;
constexpr int kPanel = kTileVectors * kLanes;
// Enough to make transposing the keys a small share. At V4's sizes they take 256 KiB of L2.
constexpr int kTaskQueries = 8;

struct alignas(kCacheLine) Buffers {
  float staged[kLanes][kPitch];
  float panel[kMaxHeadSize][kPanel];
};

struct Query {
  float* heads;
  float* weights;
  Leaders leaders;
  Range keys;
  int32_t* out;
};

template <class Words>
class TopkJob {
 public:
  TopkJob(const pk_index_topk_args& args, Arena& arena)
      : a_(args),
        size_(args.q.shape[2]),
        depth_(ceil_div(size_, Words::kValues)),
        pitch_(round_up(depth_, 32) + 16),
        heads_(round_up(args.q.shape[1], 2)),
        k_(args.out.shape[1]),
        b_(arena.take<Buffers>()) {
    // Only a query with more than k keys is scored.
    const int64_t scored =
        k_ < args.keys.shape[0] ? min<int64_t>(kTaskQueries, args.q.shape[0]) : 0;
    for (Query* query = queries_; query < queries_ + scored; ++query) {
      query->heads = arena.take(heads_ * pitch_);
      query->weights = arena.take(round_up(heads_, kPairLanes));
      query->leaders = Leaders(k_, arena);
    }
  }

  // About 10 us of work for each.
  int64_t most_workers() const {
    const double products = double(a_.q.shape[0]) * a_.keys.shape[0] * heads_ * size_;
    return min<double>(a_.q.shape[0], products / (1 << 19));
  }

  void run(const Worker& worker) {
    if (k_ == 0) return;
    const int64_t count = a_.q.shape[0];
    const int64_t step = clamp_index(count / worker.count, 1, kTaskQueries),
                  tasks = ceil_div(count, step);
    for (int64_t task; (task = claim_task(worker)) < tasks;) {
      // Later queries have more keys, and starting with them leaves no long task for the end.
      const int64_t first = (tasks - 1 - task) * step;
      choose(first, min(count, first + step));
    }
  }

 private:
  void choose(int64_t first, int64_t end) {
    Query* last = queries_;
    for (int64_t t = first; t < end; ++t) {
      const Span keys = range_at(a_.key_range, t, a_.keys.shape[0]);
      int32_t* out = static_cast<int32_t*>(a_.out.data) + t * a_.out.stride[0];
      if (keys.length > k_) {
        stage(*last++, t, {keys.first, keys.first + keys.length}, out);
      } else {
        for (int64_t i = 0; i < k_; ++i) out[i] = i < keys.length ? keys.first + i : -1;
      }
    }
    for (int64_t key = 0;; key += kPanel) {
      int64_t wanted = INT64_MAX;
      for (const Query* q = queries_; q < last; ++q) {
        if (q->keys.end > key) wanted = min(wanted, max(key, q->keys.begin));
      }
      if (wanted == INT64_MAX) break;
      transpose_keys(key = wanted);
      for (Query* q = queries_; q < last; ++q) {
        if (q->keys.begin < key + kPanel && q->keys.end > key) score(*q, key);
      }
    }
    for (Query* q = queries_; q < last; ++q) q->leaders.write(q->out);
  }

  void stage(Query& query, int64_t t, Range keys, int32_t* out) {
    query.keys = keys;
    query.out = out;
    query.leaders.clear();
    read_row(query.weights, row_of(a_.weights, 1, t), a_.q.shape[1]);
    for (int64_t h = 0; h < heads_; ++h) {
      float* const row = query.heads + h * pitch_;
      h < a_.q.shape[1] ? read_words<Words>(row, row_of(a_.q, 2, t, h), size_) : zero(row, depth_);
    }
  }

  void transpose_keys(int64_t first) {
    const int64_t last = a_.keys.shape[0] - 1;
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        read_words<Words>(b_->staged[i], row_of(a_.keys, 1, min(first + lane + i, last)), size_);
        prefetch(row_of(a_.keys, 1, min(first + kPanel + lane + i, last)).data,
                 size_ * element_bytes(a_.keys.dtype));
      }
      for (int d = 0; d < depth_; d += kLanes) {
        transpose_square(&b_->panel[d][lane], kPanel, &b_->staged[0][d], kPitch);
      }
    }
  }

  void score(Query& query, int64_t first_key) {
    F32 scores[kTileVectors] = {};
    multiply_panel<Words>(query.heads, pitch_, b_->panel[0], kPanel, heads_, depth_,
                          [&](auto& tile, int64_t first) PK_INLINE_LAMBDA {
                            tile.each([&](F32 product, int h, int lane) PK_INLINE_LAMBDA {
                              F32& sum = scores[lane / kLanes];
                              sum = fma(max(product, F32{}), splat(query.weights[first + h]), sum);
                            });
                          });
    int32_t ranks[kPanel];
    PK_UNROLL for (int v = 0; v < kTileVectors; ++v) store(ranks + v * kLanes, ranks_of(scores[v]));
    const int64_t end = min(query.keys.end, first_key + kPanel);
    for (int64_t key = max(query.keys.begin, first_key); key < end; ++key) {
      query.leaders.offer(ranks[key - first_key], key);
    }
  }

  const pk_index_topk_args& a_;
  const int size_;
  const int depth_;      // in words
  const int pitch_;      // of a query's heads: an odd number of cache lines
  const int64_t heads_;  // padded with a zero head to an even number
  const int64_t k_;
  Buffers* const b_;
  Query queries_[kTaskQueries] = {};
};

}  // namespace

extern const Kernel<pk_index_topk_args> kIndexTopk =
    kernel_by_words<TopkJob, pk_index_topk_args, false>();

}  // namespace pk::PK_ISA
