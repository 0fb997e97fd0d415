// The operands of attention on many rows. A panel has kPanel of a task's rows along its lanes, so
// the softmax runs down the keys with no sum across lanes.
#pragma once

#include "../../runtime/cpu/simd/words.h"
#include "products.h"
#include "softmax.h"

namespace pk::PK_ISA {

template <class Words>
struct Layout {
  static constexpr int kValues = Words::kValues;
  // A block's keys, and the words that they take along the summed axis.
  static constexpr int kKeyWords = kMostBlockKeys / 2, kKeys = kKeyWords * kValues;
  static constexpr int kSizeWords = kMaxHeadSize / kValues;

  using Panel = float[kSizeWords][kPanel];
  using Logits = float[kKeys][kPanel];
  using KeyRows = float[kKeys][kSizeWords + 16];
  using KeyColumns = float[kMaxHeadSize][kKeyWords + 16];
};

// The word that holds these neighbours along the summed axis.
template <int kValues>
PK_INLINE F32 word_of(const F32 (&values)[kValues]) {
  if constexpr (kValues == 1) return values[0];
  return F32(pack_bf16({values[0], values[kValues - 1]}));
}

// The task's rows of `tensor` from `first`, transposed. Lanes past the last row are zero.
template <class Words>
void stage_panel(float (*panel)[kPanel], const Task& task, const pk_tensor& tensor, int first) {
  const int size = tensor.shape[3], depth = size / Words::kValues;
  alignas(kCacheLine) float rows[kLanes][kPitch];
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    for (int r = 0; r < kLanes; ++r) {
      const int row = first + lane + r;
      row < task.rows ? read_words<Words>(rows[r], task.row_in(tensor, row), size)
                      : zero(rows[r], round_up(depth, kLanes));
    }
    for (int d = 0; d < depth; d += kLanes) {
      transpose_square(&panel[d][lane], kPanel, &rows[0][d], kPitch);
    }
  }
}

// Calls body(lane, values) with each of the first `rows` lanes of a panel of sums, as a row.
template <class Body>
void for_lanes(const float (*sums)[kPanel], int rows, int size, Body body) {
  alignas(kCacheLine) float square[kLanes][kPitch];
  for (int lane = 0; lane < min(rows, kPanel); lane += kLanes) {
    for (int d = 0; d < size; d += kLanes) {
      transpose_square(&square[0][d], kPitch, &sums[d][lane], kPanel);
    }
    for (int r = 0; r < min(kLanes, rows - lane); ++r) body(lane + r, square[r]);
  }
}

// A block's keys or values as words, and rows of zeros up to a whole vector of pairs.
template <class Words, int kRowPitch>
void stage_rows(float (*rows)[kRowPitch], const Attention& a, char* const* from, int count) {
  const int size = a.k.shape[3];
  for (int n = 0; n < count; ++n) read_words<Words>(rows[n], {from[n], a.k.dtype, 1}, size);
  for (int n = count; n % kPairLanes; ++n) zero(rows[n], round_up(size / Words::kValues, kLanes));
}

// Transposes staged rows, for a product that sums over keys. A word then holds neighbouring keys.
template <class Words, int kColumnPitch, int kRowPitch>
void stage_columns(float (*columns)[kColumnPitch], const float (*rows)[kRowPitch], int count,
                   int size) {
  constexpr int kValues = Words::kValues;
  for (int key = 0; key < count; key += kLanes * kValues) {
    for (int d = 0; d < size / kValues; d += kLanes) {
      PK_UNROLL for (int half = 0; half < kValues; ++half) {
        F32 square[kLanes];
        PK_UNROLL for (int r = 0; r < kLanes; ++r) {
          const U32 even = load<U32>(&rows[key + r * kValues][d]);
          const U32 odd = load<U32>(&rows[key + r * kValues + kValues - 1][d]);
          square[r] = F32(kValues == 1 ? even
                          : half       ? high_halves(even, odd)
                                       : low_halves(even, odd));
        }
        transpose(square);
        PK_UNROLL for (int r = 0; r < kLanes; ++r) {
          store(&columns[(d + r) * kValues + half][key / kValues], square[r]);
        }
      }
    }
  }
}

// The keys that each lane of a panel sees. Neither end falls from one lane to the next.
struct PanelReach {
  int32_t first[kPanel];
  int32_t last[kPanel];

  void set(const Task& task, int first_row) {
    for (int lane = 0; lane < kPanel; ++lane) {
      const Reach reach = task.reach(first_row + lane);
      first[lane] = reach.first, last[lane] = reach.last;
    }
  }

  // How many of a block's keys the panel needs, rounded up to a pair.
  int keys_in(const KeyBlock& block) const {
    int count = block.position[block.count - 1] < first[0] ? 0 : block.count;
    while (count && block.position[count - 1] > last[kPanel - 1]) --count;
    return round_up(count, 2);
  }

  // Only keys at the two ends of a block can be hidden from a lane.
  void hide(float (*logits)[kPanel], const KeyBlock& block, int count) const {
    const auto hide_key = [&](int key) {
      const int32_t position = block.position[key];
      PK_UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        const auto sees =
            (position >= load<I32>(first + lane)) & (position <= load<I32>(last + lane));
        store(&logits[key][lane], sees ? load(&logits[key][lane]) : splat(kHidden));
      }
    };
    for (int key = 0; key < count && block.position[key] < first[kPanel - 1]; ++key) hide_key(key);
    for (int key = count - 1; key >= 0 && block.position[key] > last[0]; --key) hide_key(key);
  }
};

}  // namespace pk::PK_ISA
