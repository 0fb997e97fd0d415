// What the host tells the gated delta rule's kernels.
#pragma once

#include "../../runtime/ascend/layout.h"
#include "../abi.h"

namespace pk::ascend {

// Tokens in a chunk. A row of a chunk's fp32 square is one vector repeat.
constexpr int kChunk = 64;
constexpr int kSquare = kChunk * kChunk;
constexpr int kChunkElements = kChunk * kHeadSize;
constexpr int kStateElements = kHeadSize * kHeadSize;

struct DeltaPlan {
  pk_gated_delta_args args;
  // Device code has no doubles.
  float scale;
  uint32_t blocks;
  // Whether the kernels hold a state as [V, K], because that is how it lies in memory.
  int64_t v_first;
  uint64_t workspace;
  uint64_t ffts;
  int64_t ticket;
  uint32_t checks_slots;
  // The update's kernel follows a chunked call, and runs only the scans that overflowed there.
  uint32_t redoes;
};

}  // namespace pk::ascend
