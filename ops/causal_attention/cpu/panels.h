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
  static constexpr int kKeyWords = kMostBlockKeys / max(kValues, 2), kKeys = kKeyWords * kValues;
  static constexpr int kSizeWords = kMaxHeadSize / kValues;

  using Panel = float[kSizeWords][kPanel];
  using Logits = float[kKeys][kPanel];
  using KeyRows = float[kKeys][kSizeWords + 16];
  using KeyColumns = float[kMaxHeadSize][kKeyWords | 16];
};

// The word that holds these neighbours along the summed axis.
template <int kValues>
PK_INLINE F32 word_of(const F32 (&values)[kValues]) {
  if constexpr (kValues == 1) return values[0];
  return F32(pack_bf16({values[0], values[kValues - 1]}));
}

// Transposes rows of `depth` words into a panel. read(to, lane) gives each of the first `count`,
// and the other lanes are zero.
template <class Read>
void stage_panel(float (*panel)[kPanel], int count, int depth, Read read) {
  alignas(kCacheLine) float rows[kLanes][kPitch];
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    for (int r = 0; r < kLanes; ++r) {
      lane + r < count ? read(rows[r], lane + r) : zero(rows[r], round_up(depth, kLanes));
    }
    for (int d = 0; d < depth; d += kLanes) {
      transpose_square(&panel[d][lane], kPanel, &rows[0][d], kPitch);
    }
  }
}

// The task's rows of `tensor`, from `first`.
template <class Words>
void stage_panel(float (*panel)[kPanel], const Task& task, const pk_tensor& tensor, int first) {
  const int size = tensor.shape[3];
  stage_panel(panel, task.rows - first, size / Words::kValues, [&](float* to, int lane) {
    read_words<Words>(to, task.row_in(tensor, first + lane), size);
  });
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

// Rows of zeros after a block's last key, as far as a transposition reads.
template <class Words, int kRowPitch>
void pad_rows(float (*rows)[kRowPitch], int count, int size) {
  const int depth = round_up(size / Words::kValues, kLanes);
  for (int n = count; n % (kLanes * Words::kValues); ++n) zero(rows[n], depth);
}

// A block's keys or values as words.
template <class Words, int kRowPitch>
void stage_rows(float (*rows)[kRowPitch], const Attention& a, char* const* from, int count) {
  const int size = a.k.shape[3];
  for (int n = 0; n < count; ++n) read_words<Words>(rows[n], {from[n], a.k.dtype, 1}, size);
  pad_rows<Words>(rows, count, size);
}

// The words that hold value `part` of each of these rows' words.
template <int kValues, int kRowPitch>
PK_INLINE U32 across_rows(const float (*rows)[kRowPitch], int d, int part) {
  const auto words = [&](int row) PK_INLINE_LAMBDA { return load<U32>(&rows[row][d]); };
  if constexpr (kValues == 1) return words(0);
  if constexpr (kValues == 2) {
    return part ? high_halves(words(0), words(1)) : low_halves(words(0), words(1));
  }
  U32 bytes = {};
  PK_UNROLL for (int n = 0; n < kValues; ++n) {
    const U32 moved = n < part ? words(n) >> 8 * (part - n) : words(n) << 8 * (n - part);
    bytes |= moved & 0xffu << 8 * n;
  }
  return bytes;
}

// Transposes staged rows, for a product that sums over keys. A word then holds neighbouring keys.
template <class Words, int kColumnPitch, int kRowPitch>
void stage_columns(float (*columns)[kColumnPitch], const float (*rows)[kRowPitch], int count,
                   int size) {
  constexpr int kValues = Words::kValues;
  for (int key = 0; key < count; key += kLanes * kValues) {
    for (int d = 0; d < size / kValues; d += kLanes) {
      PK_UNROLL for (int part = 0; part < kValues; ++part) {
        F32 square[kLanes];
        PK_UNROLL for (int r = 0; r < kLanes; ++r) {
          square[r] = F32(across_rows<kValues>(rows + key + r * kValues, d, part));
        }
        transpose(square);
        PK_UNROLL for (int r = 0; r < kLanes; ++r) {
          store(&columns[(d + r) * kValues + part][key / kValues], square[r]);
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

  // How many of a block's keys the panel needs, rounded up to a pair and a word.
  int keys_in(const KeyBlock& block, int word) const {
    int count = block.position[block.count - 1] < first[0] ? 0 : block.count;
    while (count && block.position[count - 1] > last[kPanel - 1]) --count;
    return round_up(count, max(word, 2));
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
