// A block of keys in fp32, or in bf16 with the weights rounded to bf16 too.
#pragma once

#include "many_rows.h"

namespace pk::PK_ISA {

template <class Words>
class alignas(kCacheLine) FloatBlock {
  using L = Layout<Words>;
  static constexpr int kValues = Words::kValues;

 public:
  // Staging costs a few percent at this many rows, and a task's buffers take under a MiB of L2.
  static constexpr int kTaskRows = 256, kKeys = L::kKeys;
  using Queries = typename L::Panel;

  static void stage_queries(Queries& queries, const Task& task, int first_row) {
    stage_panel<Words>(queries, task, task.a.q, first_row);
  }

  void stage(const Attention& a, const KeyBlock& block) {
    stage_rows<Words>(keys_, a, block.v, block.count);
    stage_columns<Words>(values_, keys_, block.count, a.k.shape[3]);
    stage_rows<Words>(keys_, a, block.k, block.count);
  }

  void add_to(Progress& progress, const Queries& queries, const Attention& a, const KeyBlock& block,
              Lookahead& lookahead) {
    const int count = progress.reach.keys_in(block, kValues), size = a.q.shape[3];
    if (!count) return;
    const float scale = a.scale * kLog2E;
    multiply<Words>(keys_, queries, count, size / kValues, lookahead,
                    [&](F32 dot, int key, int lane)
                        PK_INLINE_LAMBDA { store(&logits_[key][lane], dot * scale); });
    progress.reach.hide(logits_, block, count);
    F32 fade[kTileVectors];
    exponentiate(progress, count, fade);
    multiply<Words>(values_, logits_, size, count / kValues, lookahead,
                    [&](F32 sum, int d, int lane) PK_INLINE_LAMBDA {
                      float* at = &progress.sums[d][lane];
                      store(at, fma(load(at), fade[lane / kLanes], sum));
                    });
  }

 private:
  // Turns the logits into words of weights, in place.
  PK_INLINE void exponentiate(Progress& progress, int count, F32 (&fade)[kTileVectors]) {
    F32 peak[kTileVectors], total[kTileVectors] = {}, ones[kValues];
    for (F32& one : ones) one = splat(1);
    const F32 one_each = word_of(ones);
    PK_UNROLL for (int v = 0; v < kTileVectors; ++v) peak[v] = load(progress.peak + v * kLanes);
    raise_peaks(peak, logits_, count);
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
    PK_UNROLL for (int v = 0; v < kTileVectors; ++v) fade[v] =
        progress.advance(v, peak[v], total[v]);
  }

  typename L::KeyRows keys_;
  typename L::KeyColumns values_;
  typename L::Logits logits_;
};

}  // namespace pk::PK_ISA
