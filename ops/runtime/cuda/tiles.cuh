// Cutting a batch of sequences into tiles of tokens, when only the device knows their lengths.
//
// With cu_seqlens, sequence n's tiles are numbered from cu_seqlens[n] / size + n. That leaves a few
// numbers unused, but it needs no prefix sum, and the host can bound it. Every sequence has a tile
// 0, even an empty one. The rows after the last sequence count as one more.
#pragma once

#include "launch.cuh"
#include "numbers.cuh"

#define PK_INDEX_FUNCTION static __host__ PK_DEVICE
#include "../sequences.h"

namespace pk::cuda {

struct Tile {
  int64_t sequence;
  Span span;       // the whole sequence
  int64_t offset;  // this tile's first token within it
  int64_t length;
  bool exists;
  bool unused_rows;  // no sequence, only the rows after the last one

  PK_DEVICE int64_t first_row() const { return span.first + offset; }
  PK_DEVICE bool is_last() const { return offset + length == span.length; }
};

class Tiling {
 public:
  // `activations` is [B, T, ...].
  Tiling(const pk_tensor& cu_seqlens, const pk_tensor& activations, int64_t size)
      : cu_seqlens_(cu_seqlens),
        sequences_(sequence_count(cu_seqlens, activations.shape[0])),
        tokens_(activations.shape[1]),
        size_(size),
        per_sequence_(std::max<int64_t>(1, ceil_div(tokens_, size))) {
    if (count() > INT_MAX)
      throw Error{PK_UNSUPPORTED, "the batch has 2^31 tiles or more; split it"};
  }

  __host__ PK_DEVICE int64_t size() const { return size_; }

  // One past the highest tile number.
  int64_t count() const {
    return packed() ? tokens_ / size_ + sequences_ + 1 : sequences_ * per_sequence_;
  }

  PK_DEVICE int64_t first_number(int64_t sequence, const Span& span) const {
    return packed() ? span.first / size_ + sequence : sequence * per_sequence_;
  }

  // A whole warp calls this together.
  PK_DEVICE Tile find(uint32_t number) const {
    Tile tile;
    tile.sequence = packed() ? search(number) : number / uint32_t(per_sequence_);
    tile.unused_rows = tile.sequence == sequences_;
    tile.span = tile.unused_rows ? unused_span(cu_seqlens_, tokens_)
                                 : sequence_span(cu_seqlens_, tile.sequence, tokens_);
    tile.offset = (number - first_number(tile.sequence, tile.span)) * size_;
    tile.length = min(size_, tile.span.length - tile.offset);
    tile.exists = tile.offset == 0 || (tile.offset > 0 && tile.length > 0);
    return tile;
  }

 private:
  __host__ PK_DEVICE bool packed() const { return cu_seqlens_.dtype != PK_ABSENT; }

  // The last sequence whose first tile is at most `number`. Each round probes 32 bounds at once.
  PK_DEVICE int search(int64_t number) const {
    int first = 0;
    for (uint32_t candidates = sequences_ + 1; candidates > 1;) {
      const uint32_t step = ceil_div(candidates, kWarp), skipped = lane_index() * step;
      const int64_t probe = first + skipped;
      const bool starts_before = skipped > 0 && skipped < candidates &&
                                 index_at(cu_seqlens_, probe) < (number - probe + 1) * size_;
      const uint32_t passed = __popc(__ballot_sync(kAllLanes, starts_before)) * step;
      first += passed;
      candidates = min(step, candidates - passed);
    }
    return first;
  }

  pk_tensor cu_seqlens_;
  int64_t sequences_;
  int64_t tokens_;
  int64_t size_;
  int64_t per_sequence_;
};

// The offset of a row in a [B, T, ...] tensor.
PK_DEVICE int64_t row_offset(const pk_tensor& tensor, int64_t batch, int64_t row) {
  return batch * tensor.stride[0] + row * tensor.stride[1];
}

}  // namespace pk::cuda
