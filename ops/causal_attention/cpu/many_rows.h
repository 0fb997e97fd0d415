// Attention for a task of many rows, as in a prefill.
//
// A block of keys and values is staged once for the whole task. Then for each panel of rows, with
// peak the largest logit so far:
//   weights[key][row] = 2^(scale * keys[key] . q[row] - peak[row])
//   sums[d][row] = fade[row] * sums[d][row] + sum(key) values[key][d] * weights[key][row]
// where fade is how much the peak's rise shrinks what came before. No step mixes lanes, so a row's
// bits do not depend on its task. With BF16 dot products the weights are rounded to bf16.
#pragma once

#include "panels.h"

namespace pk::PK_ISA {

// Staging costs a few percent at this many rows, and the buffers take under a MiB of L2.
constexpr int kMostTaskRows = 256;

template <class Words>
class alignas(kCacheLine) ManyRows {
 public:
  void attend(const Task& task) {
    const Attention& a = task.a;
    const int panels = ceil_div(task.rows, kPanel), size = a.q.shape[3];
    VisibleKeys visible(task);
    KeyBlock *block = &blocks_[0], *next = &blocks_[1];
    visible.fill(*block, L::kKeys);
    for (int p = 0; p < panels; ++p) start(panels_[p], task, p * kPanel);
    while (block->count) {
      stage_rows<Words>(keys_, a, block->v, block->count);
      stage_columns<Words>(values_, keys_, block->count, size);
      stage_rows<Words>(keys_, a, block->k, block->count);
      visible.fill(*next, L::kKeys);
      Lookahead lookahead(a, *next);
      for (int p = 0; p < panels; ++p) add_block(panels_[p], a, *block, lookahead);
      KeyBlock* const done = block;
      block = next, next = done;
    }
    for (int p = 0; p < panels; ++p) {
      const Panel& panel = panels_[p];
      for_lanes(panel.sums, task.rows - p * kPanel, size, [&](int lane, float* sums) {
        finish_row(task, p * kPanel + lane, sums, panel.peak[lane], panel.total[lane]);
      });
    }
  }

 private:
  using L = Layout<Words>;
  static constexpr int kValues = Words::kValues;

  struct alignas(kCacheLine) Panel {
    typename L::Panel q;
    float sums[kMaxHeadSize][kPanel];
    float peak[kPanel];
    float total[kPanel];  // the denominator, over 2^peak
    PanelReach reach;
  };

  static void start(Panel& panel, const Task& task, int first_row) {
    stage_panel<Words>(panel.q, task, task.a.q, first_row);
    panel.reach.set(task, first_row);
    zero(panel.sums[0], task.a.q.shape[3] * kPanel);
    zero(panel.total, kPanel);
    for (float& peak : panel.peak) peak = kNoPeak;
  }

  void add_block(Panel& panel, const Attention& a, const KeyBlock& block, Lookahead& lookahead) {
    const int count = panel.reach.keys_in(block), size = a.q.shape[3];
    if (!count) return;
    const float scale = a.scale * kLog2E;
    multiply<Words>(keys_, panel.q, count, size / kValues, lookahead,
                    [&](F32 dot, int key, int lane)
                        PK_INLINE_LAMBDA { store(&logits_[key][lane], dot * scale); });
    panel.reach.hide(logits_, block, count);
    F32 fade[kTileVectors];
    exponentiate(panel, count, fade);
    multiply<Words>(values_, logits_, size, count / kValues, lookahead,
                    [&](F32 sum, int d, int lane) PK_INLINE_LAMBDA {
                      float* at = &panel.sums[d][lane];
                      store(at, fma(load(at), fade[lane / kLanes], sum));
                    });
  }

  // Turns the logits into words of weights, in place.
  PK_INLINE void exponentiate(Panel& panel, int count, F32 (&fade)[kTileVectors]) {
    F32 peak[kTileVectors], total[kTileVectors] = {}, ones[kValues];
    for (F32& one : ones) one = splat(1);
    const F32 one_each = word_of(ones);
    PK_UNROLL for (int v = 0; v < kTileVectors; ++v) peak[v] = load(panel.peak + v * kLanes);
    for (int key = 0; key < count; key += 2) {
      PK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const float* at = &logits_[key][v * kLanes];
        peak[v] = max(max(load(at), load(at + kPanel)), peak[v]);
      }
    }
    for (int word = 0; word < count / kValues; ++word) {
      PK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        F32 weights[kValues];
        PK_UNROLL for (int n = 0; n < kValues; ++n) {
          const F32 logit = load(&logits_[word * kValues + n][v * kLanes]);
          weights[n] = weight_of<kValues == 2>(logit - peak[v]);
        }
        const F32 rounded = word_of(weights);
        store(&logits_[word][v * kLanes], rounded);
        total[v] = Words::multiply_add(one_each, rounded, total[v]);
      }
    }
    PK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      fade[v] = weight_of(load(panel.peak + v * kLanes) - peak[v]);
      store(panel.peak + v * kLanes, peak[v]);
      store(panel.total + v * kLanes, fma(load(panel.total + v * kLanes), fade[v], total[v]));
    }
  }

  Panel panels_[kMostTaskRows / kPanel];
  typename L::KeyRows keys_;
  typename L::KeyColumns values_;
  typename L::Logits logits_;
  KeyBlock blocks_[2];
};

}  // namespace pk::PK_ISA
