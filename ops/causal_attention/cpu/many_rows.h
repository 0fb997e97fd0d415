// Attention for a task of many rows, as in a prefill.
//
// A block of keys and values is staged once for the whole task. Then for each panel of rows, with
// peak the largest logit so far:
//   weights[key][row] = 2^(scale * keys[key] . q[row] - peak[row])
//   sums[d][row] = fade[row] * sums[d][row] + sum(key) values[key][d] * weights[key][row]
// where fade is how much the peak's rise shrinks what came before. No step mixes lanes, so a row's
// bits do not depend on its task. A Block class holds the staged keys and does those two steps.
#pragma once

#include "panels.h"

namespace pk::PK_ISA {

// The softmax of a panel's rows over the keys so far.
struct alignas(kCacheLine) Progress {
  float sums[kMaxHeadSize][kPanel];
  float peak[kPanel];
  float total[kPanel];  // the denominator, over 2^peak
  PanelReach reach;

  // Takes a block's total, over the new peak, for one vector of lanes. Returns the fade.
  PK_INLINE F32 advance(int vector, F32 new_peak, F32 added) {
    const int lane = vector * kLanes;
    const F32 fade = weight_of(load(peak + lane) - new_peak);
    store(peak + lane, new_peak);
    store(total + lane, fma(load(total + lane), fade, added));
    return fade;
  }
};

// Raises each lane's peak to the largest of an even number of logits.
PK_INLINE void raise_peaks(F32 (&peak)[kTileVectors], const float (*logits)[kPanel], int count) {
  for (int key = 0; key < count; key += 2) {
    PK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const float* at = &logits[key][v * kLanes];
      peak[v] = max(max(load(at), load(at + kPanel)), peak[v]);
    }
  }
}

template <class Block>
class alignas(kCacheLine) ManyRows {
 public:
  void attend(const Task& task) {
    const Attention& a = task.a;
    const int panels = ceil_div(task.rows, kPanel), size = a.q.shape[3];
    VisibleKeys visible(task, Block::kKeys);
    for (int p = 0; p < panels; ++p) {
      Block::stage_queries(queries_[p], task, p * kPanel);
      start(progress_[p], task, p * kPanel);
    }
    while (const KeyBlock* keys = visible.advance()) {
      block_.stage(a, *keys);
      Lookahead lookahead(a, visible.coming());
      for (int p = 0; p < panels; ++p)
        block_.add_to(progress_[p], queries_[p], a, *keys, lookahead);
    }
    for (int p = 0; p < panels; ++p) {
      const Progress& done = progress_[p];
      for_lanes(done.sums, task.rows - p * kPanel, size, [&](int lane, float* sums) {
        finish_row(task, p * kPanel + lane, sums, done.peak[lane], done.total[lane]);
      });
    }
  }

 private:
  static void start(Progress& progress, const Task& task, int first_row) {
    progress.reach.set(task, first_row);
    zero(progress.sums[0], task.a.q.shape[3] * kPanel);
    zero(progress.total, kPanel);
    for (float& peak : progress.peak) peak = kNoPeak;
  }

  Progress progress_[Block::kTaskRows / kPanel];
  typename Block::Queries queries_[Block::kTaskRows / kPanel];
  Block block_;
};

}  // namespace pk::PK_ISA
