// A block of keys with both products in 8-bit integers.
//
// Each row of q, k and v is rounded with a scale of its own, q and k after the Hadamard rotation.
// A value's scale joins its key's logit, so the second product needs none. Its weights are rounded
// against the largest in their block, not in the whole row, so a long flat tail is not lost. No
// scale is shared among tokens, and so none lets a later token change an earlier one.
#pragma once

#include "../../runtime/cpu/simd/rounding.h"
#include "many_rows.h"

namespace pk::PK_ISA {

template <class Words>
class alignas(kCacheLine) IntegerBlock {
  using L = Layout<Words>;
  using Code = typename Words::Code;
  static constexpr int kValues = Words::kValues;

 public:
  // With fewer rows, rounding the keys costs more than it saves.
  static constexpr int kLeastRows = 64;
  static constexpr int kTaskRows = kValues == 4 ? 512 : 256, kKeys = L::kKeys;

  struct alignas(kCacheLine) Queries {
    typename L::Panel codes;
    float scale[kPanel];
  };

  static void stage_queries(Queries& queries, const Task& task, int first_row) {
    const int size = task.a.q.shape[3];
    zero(queries.scale, kPanel);
    stage_panel(queries.codes, task.rows - first_row, depth_of(size), [&](float* to, int lane) {
      const Rounded row =
          round_head<true>(to, task.row_in(task.a.q, first_row + lane), size, Words::kOffset);
      queries.scale[lane] = row.scale * task.a.scale * kLog2E;
    });
  }

  void stage(const Attention& a, const KeyBlock& block) {
    const int size = a.k.shape[3];
    for (int n = 0; n < block.count; ++n) {
      const float scale = round_head<false>(keys_[n], {block.v[n], a.v.dtype, 1}, size, 0).scale;
      of_key_[n].log_value_scale = __builtin_log2f(scale);
      of_key_[n].inverse_value_scale = 1 / scale;
    }
    pad_rows<Words>(keys_, block.count, round_up(size, kRotated));
    stage_columns<Words>(values_, keys_, block.count, size);
    for (int n = 0; n < block.count; ++n) {
      const Rounded key = round_head<true>(keys_[n], {block.k[n], a.k.dtype, 1}, size, 0);
      of_key_[n].scale = key.scale, of_key_[n].excess = Words::kOffset * int32_t(key.sum);
    }
    for (int n = block.count; n % 4; ++n) of_key_[n] = {};
  }

  void add_to(Progress& progress, const Queries& queries, const Attention& a, const KeyBlock& block,
              Lookahead& lookahead) {
    const int count = progress.reach.keys_in(block, kValues), size = a.q.shape[3];
    if (!count) return;
    multiply<Words>(
        keys_, queries.codes, count, depth_of(size), lookahead,
        [&](F32 dot, int key, int lane) PK_INLINE_LAMBDA {
          const OfKey& own = of_key_[key];
          const F32 logit = as_float(integer_sums(dot) - own.excess) * load(queries.scale + lane);
          store(&logits_[key][lane], fma(logit, splat(own.scale), splat(own.log_value_scale)));
        });
    progress.reach.hide(logits_, block, count);
    F32 fade[kTileVectors], share[kTileVectors];
    exponentiate(progress, count, fade, share);
    multiply<Words>(values_, logits_, size, count / kValues, lookahead,
                    [&](F32 sum, int d, int lane) PK_INLINE_LAMBDA {
                      float* at = &progress.sums[d][lane];
                      const F32 added = as_float(integer_sums(sum)) * share[lane / kLanes];
                      store(at, fma(load(at), fade[lane / kLanes], added));
                    });
  }

 private:
  // The largest weight. It takes the unsigned operand, if the instruction has one.
  static constexpr int kTop = kValues == 4 && !Words::kOffset ? 127 : 255;

  struct OfKey {
    float scale;
    int32_t excess;  // what the queries' offset adds to a dot product
    float log_value_scale, inverse_value_scale;
  };

  static int depth_of(int size) { return round_up(size, kRotated) / kValues; }
  static PK_INLINE F32 as_float(I32 values) { return __builtin_convertvector(values, F32); }

  // A row that is not finite gets a scale of NaN.
  template <bool kRotates>
  static PK_INLINE Rounded round_head(float* to, Row row, int size, int offset) {
    // So that a row of zeros still has a logarithm, and does not lose its weight by underflow.
    constexpr float kLeast = 0x1p-40f;
    alignas(kCacheLine) float spare[kMaxHeadSize];
    const Rounded rounded =
        round_row<kRotates>(reinterpret_cast<Code*>(to), offset, row, size, spare, kLeast);
    return rounded.scale <= __FLT_MAX__ ? rounded : Rounded{__builtin_nanf(""), 0};
  }

  // Turns the logits into words of weights, in place. `share` is what a weight of one is worth.
  PK_INLINE void exponentiate(Progress& progress, int count, F32 (&fade)[kTileVectors],
                              F32 (&share)[kTileVectors]) {
    F32 highest[kTileVectors], total[kTileVectors] = {};
    for (F32& lanes : highest) lanes = splat(kNoPeak);
    raise_peaks(highest, logits_, count);
    for (int word = 0; word < count / kValues; ++word) {
      PK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        U32 codes = {};
        PK_UNROLL for (int n = 0; n < kValues; ++n) {
          const int key = word * kValues + n;
          const F32 weight = weight_of<true>(load(&logits_[key][v * kLanes]) - highest[v]);
          total[v] = fma(weight, splat(of_key_[key].inverse_value_scale), total[v]);
          // The rounder's own bits are shifted out, or else subtracted below.
          codes += U32(fma(weight, splat(kTop), splat(kRounder))) << 32 / kValues * n;
        }
        store(&logits_[word][v * kLanes], codes - kRounderBits);
      }
    }
    PK_UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const F32 peak = max(highest[v], load(progress.peak + v * kLanes));
      const F32 worth = weight_of(highest[v] - peak);
      fade[v] = progress.advance(v, peak, total[v] * worth);
      share[v] = worth * (1.f / kTop);
    }
  }

  // Adding this rounds to an integer, and leaves that in the low bits.
  static constexpr float kRounder = 0x1.8p23f;
  static constexpr uint32_t kRounderBits = kValues == 4 ? 0x4b400000u + 0x40000000u : 0x4b400000u;

  typename L::KeyRows keys_;
  typename L::KeyColumns values_;
  typename L::Logits logits_;
  OfKey of_key_[kKeys];
};

}  // namespace pk::PK_ISA
