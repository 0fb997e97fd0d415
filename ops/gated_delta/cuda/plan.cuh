// What the kernels of the chunked rule hand to each other. chunk.cu has the algorithm.
#pragma once

#include "common.cuh"

namespace pk::cuda::delta {

// With one token a lane, a single warp inverts a chunk's triangular matrix in fp32.
constexpr int kChunk = kWarp;

// A lower triangular kChunk x kChunk matrix M, as its three 16 x 16 blocks that are not zero.
// M[i][j] is element i % 8 of block[i / 16 + j / 16][i / 8 % 2][j % 16], which suits both the lane
// that writes column j and the matrix loads that read it.
struct Triangle {
  Vector block[3][2][16];
};

// All that the scan needs of one chunk and head, beside q, k and v.
struct alignas(32) Record {
  float key_factor[kChunk];    // a
  float query_factor[kChunk];  // b
  float decay[8];              // of the whole chunk, repeated so that a whole sector is written
  Triangle to_state;           // U
  Triangle to_output;          // P
};

// A block of the scan carries this many columns, and loads q and k once for them all.
constexpr int kScanWarps = 4;
constexpr int kBlockColumns = kScanWarps * kWarpColumns;

struct ChunkParams {
  pk_gated_delta_args a;
  float scale;
  Tiling chunks;
  Tiling segments;
  Record* records;  // [chunk, Hv]
  // Absent unless sequences are split. [segment, Hv, kKeySize, kKeySize + V], with the rows
  // innermost: a segment's M, then its B, which the link replaces by the state that it starts from.
  pk_tensor maps;
  uint32_t checked_slots;
};

// One head's matrix within a [.., Hv, K, V] tensor.
struct StateRef {
  const pk_tensor* tensor;
  int64_t offset;
  bool exists;

  PK_DEVICE int64_t at(int row, int column) const {
    return offset + row * tensor->stride[2] + column * tensor->stride[3];
  }
};

PK_DEVICE StateRef state_in(const pk_tensor& tensor, int64_t index, int head, bool exists = true) {
  const int64_t offset = index * tensor.stride[0] + head * tensor.stride[1];
  return {&tensor, offset, exists && tensor.dtype != PK_ABSENT};
}

// Where a sequence's states are: its slot in the pool, or its own number. Or else kPadding.
PK_DEVICE int64_t state_index(const pk_gated_delta_args& a, int64_t sequence) {
  return pool_slot(a.state_indices, sequence, 0, a.states.shape[0], a.pad_slot_id);
}

PK_DEVICE bool is_padding(const pk_gated_delta_args& a, const Tile& tile) {
  return tile.unused_rows || state_index(a, tile.sequence) == kPadding;
}

PK_DEVICE StateRef initial_state(const pk_gated_delta_args& a, int64_t sequence, int head) {
  const bool pooled = a.states.dtype != PK_ABSENT;
  return state_in(pooled ? a.states : a.initial_state, state_index(a, sequence), head,
                  !pooled || resumes(a.has_initial_state, a.all_have_state, sequence));
}

PK_DEVICE StateRef final_state(const pk_gated_delta_args& a, int64_t sequence, int head) {
  const bool pooled = a.states.dtype != PK_ABSENT;
  return state_in(pooled ? a.states : a.final_state, state_index(a, sequence), head);
}

}  // namespace pk::cuda::delta
