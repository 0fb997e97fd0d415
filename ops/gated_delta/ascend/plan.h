// What the host tells the gated delta rule's kernels, and how their cores exchange matrices.
#pragma once

#include "../../runtime/ascend/layout.h"
#include "../abi.h"

namespace pk::ascend {

// Tokens in a chunk. A row of a chunk's fp32 square is one vector repeat.
constexpr int kChunk = 64;
constexpr int kSquare = kChunk * kChunk;
constexpr int kChunkElements = kChunk * kHeadSize;
constexpr int kStateElements = kHeadSize * kHeadSize;
// The triangular solve merges diagonal blocks of 2, 4, 8, 16 and 32 rows.
constexpr int kMerges = 5;

struct DeltaPlan {
  pk_gated_delta_args args;
  // Device code has no doubles.
  float scale;
  uint32_t blocks;
  // Whether the kernels hold a state as [V, K], because that is how it lies in memory.
  int64_t v_first;
  uint64_t workspace;
  uint64_t ffts;
};

// A block's share of the workspace. Cube and vector cores have no other memory in common.
// chunk_cube.h defines the names.
struct Exchange {
  uint64_t end;
  int64_t dtype;

  Gm zeros = take(dtype, kChunkElements);
  Gm identity = take(dtype, kSquare);
  Gm kk = take(PK_FLOAT32, kSquare);
  Gm qk = take(PK_FLOAT32, kSquare);
  Gm pairs_inverse = take(dtype, kSquare);
  Gm couplings = take(dtype, kMerges* kSquare);
  Gm attention = take(dtype, kSquare);
  Gm q_from_start = take(dtype, kChunkElements);
  Gm k_from_start = take(dtype, kChunkElements);
  Gm k_to_end = take(dtype, kChunkElements);
  Gm state = take(dtype, kStateElements);
  Gm state_change = take(PK_FLOAT32, kStateElements);

  AICORE constexpr Gm take(int64_t of_dtype, int elements) {
    const Gm buffer{end, of_dtype};
    end = (buffer + elements).address;
    return buffer;
  }
};

AICORE constexpr uint64_t exchange_bytes(int64_t dtype) { return Exchange{0, dtype}.end; }

// The FFTS flags. Each says that its part of the Exchange is written.
enum ExchangeFlag { kConstantsReady, kGramsReady, kOperandsReady, kStateReady, kChangeReady };

}  // namespace pk::ascend
