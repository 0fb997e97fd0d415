// The chunked kernel's workspace, which is the only memory that its cores have in common.
// chunk_cube.h defines the names.
#pragma once

#include "plan.h"

namespace pk::ascend {

// A chunk's square is this many fractals along a side.
constexpr int kBands = kChunk / kFractalSide;
// The triangular solve merges diagonal blocks of 2, 4 and 8 rows into fractals.
constexpr int kMerges = 3;
// The chunks that a cube core holds at once.
constexpr int kWindow = 4;
// The state's value columns are independent, and the cube advances them a slice at a time.
constexpr int kSlices = 2;
constexpr int kSliceColumns = kHeadSize / kSlices;
constexpr int kBatonsPerBlock = 4;

// Where each matrix starts in a chunk's list of fractals. Zero fractals are left out. A diagonal
// matrix has kBands high parts and then kBands low parts, whose sums have nearly fp32's precision.
enum FractalIndex {
  kPairsInverse = 0,
  kCouplings = kPairsInverse + kBands,
  kBelowDiagonal = kCouplings + kMerges * kBands,
  kKeysFromStart = kBelowDiagonal + kBands * (kBands - 1) / 2,
  kKeysToEnd = kKeysFromStart + 2 * kBands,
  kQueriesFromStart = kKeysToEnd + 2 * kBands,
  // These two have no low parts, and are sent only with prescales().
  kKeyPrescales = kQueriesFromStart + 2 * kBands,
  kQueryPrescales = kKeyPrescales + kBands,
  kFractals = kQueryPrescales + kBands,
};

// In fp16, a factor that also normalises a long vector would be subnormal. The cube then first
// brings q and k to about unit length.
AICORE inline bool prescales(const pk_gated_delta_args& a) {
  return a.l2norm && a.q.dtype == PK_FLOAT16;
}

AICORE constexpr int below_diagonal(int row, int column) {
  return kBelowDiagonal + row * (row - 1) / 2 + column;
}

// Lays buffers out one after another.
struct GmArena {
  uint64_t end;
  int64_t dtype;

  AICORE constexpr Gm take(int elements) { return take(elements, dtype); }

  AICORE constexpr Gm take(int elements, int64_t of_dtype) {
    const Gm buffer{end, of_dtype};
    end = (buffer + elements).address;
    return buffer;
  }
};

// Between a block's cube core and its vector cores, once for each chunk of the window.
struct ChunkExchange {
  GmArena arena;
  Gm kk = arena.take(kSquare, PK_FLOAT32);
  Gm qk = arena.take(kSquare, PK_FLOAT32);
  Gm attention = arena.take(kSquare);
  Gm fractals = arena.take(kFractals * kFractal);
  // exp(G[last]) times the identity: the high part, and the low part.
  Gm decay = arena.take(2 * kFractal);
};

// A counter takes this many floats, so that it has a cache line of its own.
constexpr int kLine = 128;

// A state passes from leg to leg as its high part and its low part.
struct Baton {
  GmArena arena;
  Gm state = arena.take(2 * kStateElements);
  // For each slice, the number of legs that have handed it on.
  Gm counters = arena.take(kSlices * kLine, PK_FLOAT32);

  AICORE Gm counter(int slice) const { return counters + slice * kLine; }
};

template <class Part>
AICORE constexpr int64_t bytes_of() {
  return Part{{0, PK_FLOAT16}}.arena.end;
}

// One block's share of the workspace.
struct Exchange {
  GmArena arena;
  Gm zeros = arena.take(kChunkElements);
  // The identity, and its negative.
  Gm identities = arena.take(2 * kFractal);
  // As in a baton.
  Gm initial_state = arena.take(2 * kStateElements);
  Gm final_state = arena.take(kStateElements, PK_FLOAT32);
  // Counters: the block's word in the roll call, and the outcome for its vector cores.
  Gm roll_word = arena.take(kLine, PK_FLOAT32);
  Gm runs_relays = arena.take(kLine, PK_FLOAT32);
  Gm chunks = arena.take(kWindow * bytes_of<ChunkExchange>() / sizeof(Bits));
  Gm batons = arena.take(kBatonsPerBlock * bytes_of<Baton>() / sizeof(Bits));

  AICORE ChunkExchange chunk(int64_t index) const {
    return {{chunks.address + index % kWindow * bytes_of<ChunkExchange>(), chunks.dtype}};
  }
};

AICORE inline Exchange exchange_of(const DeltaPlan& plan, int64_t block) {
  return {{plan.workspace + block * bytes_of<Exchange>(), plan.args.q.dtype}};
}

AICORE inline Baton baton_of(const DeltaPlan& plan, int number) {
  const Gm batons = exchange_of(plan, number % plan.blocks).batons;
  return {{batons.address + number / plan.blocks * bytes_of<Baton>(), batons.dtype}};
}

// The FFTS flags. Each says that its part of the workspace is written.
enum ExchangeFlag {
  kConstantsReady,
  kGramsReady,
  kOperandsReady,
  kInitialStateReady,
  kFinalStateReady,
  kCountersCleared,
  kRollCalled,
};

}  // namespace pk::ascend
