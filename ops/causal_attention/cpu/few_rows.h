// Attention for a task of few rows, as in a decode step or for one query's chosen keys.
//
// Here memory is the limit, so keys and values are read once, a vector's worth at a time, and never
// transposed. The logits have keys along the lanes, and the sums have D. Weights stay in fp32.
#pragma once

#include "panels.h"

namespace pk::PK_ISA {

// One row's softmax over some of its keys.
struct alignas(kCacheLine) Partial {
  float sums[kMaxHeadSize];
  float peak;
  float total;  // the denominator, over 2^peak
};

// Writes the task's results from the partials of its parts, which lie `step` apart.
inline void finish_parts(const Task& task, Partial* first, int64_t step) {
  for (int row = 0; row < task.rows; ++row) {
    Partial& whole = first[row];
    for (int64_t part = 1; part < task.parts; ++part) {
      const Partial& next = first[part * step + row];
      const float peak = max(whole.peak, next.peak);
      const F32 old = weight_of(splat(whole.peak - peak)),
                fresh = weight_of(splat(next.peak - peak));
      for (int d = 0; d < task.a.q.shape[3]; d += kLanes) {
        store(whole.sums + d, fma(load(whole.sums + d), old, load(next.sums + d) * fresh));
      }
      whole.peak = peak, whole.total = whole.total * old[0] + next.total * fresh[0];
    }
    finish_row(task, row, whole.sums, whole.peak, whole.total);
  }
}

// Lane n is the sum of vector n. It changes the vectors.
PK_INLINE F32 sum_each(F32 (&vectors)[kLanes]) {
  PK_UNROLL for (int count = kLanes / 2; count; count /= 2) {
    PK_UNROLL for (int n = 0; n < count; ++n) {
      const Pair halves = unzip({vectors[2 * n], vectors[2 * n + 1]});
      vectors[n] = halves.first + halves.second;
    }
  }
  return vectors[0];
}

template <class Words>
class alignas(kCacheLine) FewRows {
 public:
  // `partials` has room for the rows, rounded up to a pair.
  void attend(const Task& task, Partial* partials) {
    const int size = task.a.q.shape[3];
    VisibleKeys visible(task, kMostBlockKeys);
    for (int row = 0; row < round_up(task.rows, 2); ++row) {
      zero(partials[row].sums, round_up(size, kPairLanes));
      partials[row].peak = kNoPeak, partials[row].total = 0;
    }
    for (int row = 0; row < task.rows; ++row) {
      read_words<Words>(q_[row], task.row_in(task.a.q, row), size);
    }
    if (task.rows % 2) zero(weights_[task.rows], kMostBlockKeys);
    while (const KeyBlock* block = visible.advance()) {
      for (int key = 0; key < block->count; key += kLanes) {
        stage<Words>(task.a, block->k, key, block->count, block->v, block->count);
        score(task, key);
      }
      for (int row = 0; row < task.rows; ++row) exponentiate(task, row, *block, partials[row]);
      for (int key = 0; key < block->count; key += kLanes) {
        stage<Fp32Words>(task.a, block->v, key, block->count, visible.coming().k,
                         visible.coming().count);
        accumulate(task, key, min(kLanes, block->count - key), partials);
      }
    }
  }

 private:
  // How many rows ahead of their use they are asked for.
  static constexpr int kAhead = 16;

  // Reads kLanes of the `count` rows in `from`. Those in `later` are the ones to be read next.
  template <class As>
  PK_INLINE void stage(const Attention& a, char* const* from, int first, int count,
                       char* const* later, int later_count) {
    const int size = a.k.shape[3], bytes = size * element_bytes(a.k.dtype);
    for (int n = first; n < first + kLanes; ++n) {
      if (const int ahead = n + kAhead; ahead < count + later_count) {
        prefetch(ahead < count ? from[ahead] : later[ahead - count], bytes);
      }
      n < count ? read_words<As>(rows_[n - first], {from[n], a.k.dtype, 1}, size)
                : zero(rows_[n - first], round_up(size, kPairLanes));
    }
  }

  PK_INLINE void score(const Task& task, int first) {
    const int depth = task.a.q.shape[3] / Words::kValues;
    const float scale = task.a.scale * kLog2E;
    for (int row = 0; row < task.rows; ++row) {
      F32 dots[kLanes] = {};
      for (int d = 0; d < depth; d += kLanes) {
        const F32 q = load(&q_[row][d]);
        PK_UNROLL for (int n = 0; n < kLanes; ++n) {
          dots[n] = Words::multiply_add(q, load(&rows_[n][d]), dots[n]);
        }
      }
      store(&weights_[row][first], sum_each(dots) * scale);
    }
  }

  void exponentiate(const Task& task, int row, const KeyBlock& block, Partial& partial) {
    const Reach reach = task.reach(row);
    float* const weights = weights_[row];
    F32 peaks = splat(partial.peak), totals = {};
    for (int key = 0; key < block.count; key += kLanes) {
      const I32 position = load<I32>(block.position + key);
      const auto sees = (position >= reach.first) & (position <= reach.last);
      const F32 logits = sees ? load(weights + key) : splat(kHidden);
      store(weights + key, logits);
      peaks = max(logits, peaks);
    }
    float peak = partial.peak;
    for (int lane = 0; lane < kLanes; ++lane) peak = max(peaks[lane], peak);
    for (int key = 0; key < block.count; key += kLanes) {
      const F32 weight = weight_of(load(weights + key) - peak);
      store(weights + key, weight);
      totals += weight;
    }
    const F32 fade = weight_of(splat(partial.peak - peak));
    for (int d = 0; d < task.a.q.shape[3]; d += kLanes) {
      store(partial.sums + d, load(partial.sums + d) * fade);
    }
    partial.peak = peak, partial.total = partial.total * fade[0] + sum(totals);
  }

  PK_INLINE void accumulate(const Task& task, int first, int count, Partial* partials) {
    for_row_tiles(round_up(task.rows, 2), [&](auto height, int64_t row) PK_INLINE_LAMBDA {
      for (int d = 0; d < task.a.q.shape[3]; d += kPairLanes) {
        Tile<decltype(height)::value, 2> tile = {};
        tile.template add_product<Fp32Words, kMostBlockKeys, 1, kPitch>(&weights_[row][first],
                                                                        &rows_[0][d], count);
        tile.each([&](F32 sum, int r, int lane) PK_INLINE_LAMBDA {
          float* at = partials[row + r].sums + d + lane;
          store(at, load(at) + sum);
        });
      }
    });
  }

  float q_[kFewRows][kPitch];
  float rows_[kLanes][kPitch];
  float weights_[kFewRows][kMostBlockKeys];
};

}  // namespace pk::PK_ISA
