// How the convolution's channels and tokens are split over the vector cores.
//
// Channels form two groups, Q with K and then V, because the norm makes the first cost more. A
// group has its own cores, and is cut into head-aligned tiles and equal runs of tokens. Each pair
// of a tile and a run is a task, and normally a core has one.
#pragma once

#include "../../runtime/ascend/layout.h"
#include "../abi.h"

namespace pk::ascend {

constexpr int kMostTaps = 4;

// One core's UB. A step convolves up to `span` elements: one token of a wide tile, or several of
// a narrow one.
struct ConvBuffers {
  int span;
  UbArena arena{};
  // The latest inputs, as a ring of rows. Room for kMostTaps steps is room for one and its history.
  Ub<float> window = arena.take<float>(kMostTaps * span);
  // Repeated for each token of a step, so that every operation is one flat vector.
  Ub<float> taps = arena.take<float>(kMostTaps * span);
  Ub<float> bias = arena.take<float>(span);
  Ub<float> norms = arena.take<float>(kTile / kHeadSize);
  // Between steps, these two are StridedIo's scratch.
  Ub<float> sum = arena.take<float>(span);
  Ub<float> term = arena.take<float>(span);
  Ub<Bits> inputs = arena.take<Bits>(2 * span);
  Ub<Bits> outputs = arena.take<Bits>(2 * span);
};

struct ConvTask {
  int64_t first_channel;
  int64_t channels;
  int64_t first_row;
  int64_t end_row;
};

struct ConvGroup {
  int64_t first_channel;
  int64_t channels;
  int64_t tiles;
  int64_t runs;
  int64_t cores;

  AICORE int64_t tasks() const { return tiles * runs; }
};

struct ConvShape {
  int64_t rows;
  int64_t qk_channels;
  int64_t v_channels;
  int64_t head_dim;
};

struct ConvTiling {
  ConvShape shape;
  int64_t span;
  // The first cores take Q and K, the rest V.
  ConvGroup qk;
  ConvGroup v;

  // Gives a core's n-th task, or false if it has no more.
  AICORE bool task(int64_t core, int64_t n, ConvTask& found) const {
    const ConvGroup& group = core < qk.cores ? qk : v;
    const int64_t rank = core < qk.cores ? core : core - qk.cores;
    const int64_t index = rank + n * group.cores;
    if (rank >= group.cores || index >= group.tasks()) return false;
    const int64_t tile = index % group.tiles, run = index / group.tiles;
    const int64_t heads = divide_up(group.channels, shape.head_dim);
    const int64_t first = heads * tile / group.tiles * shape.head_dim;
    const int64_t end = least(heads * (tile + 1) / group.tiles * shape.head_dim, group.channels);
    found = {group.first_channel + first, end - first, shape.rows * run / group.runs,
             shape.rows * (run + 1) / group.runs};
    return true;
  }
};

// Needs a row, a channel, and two cores or more.
ConvTiling tile_convolution(const ConvShape& shape, int ub_bytes, int vector_cores);

struct ConvPlan {
  pk_conv1d_qkv_args args;
  ConvTiling tiling;
  uint32_t blocks;
  uint32_t checks_slots;
};

}  // namespace pk::ascend
