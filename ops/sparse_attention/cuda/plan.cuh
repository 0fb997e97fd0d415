// What the host and the kernels of sparse attention agree on.
#pragma once

#include <cfloat>

#include "../../runtime/cuda/memory.cuh"
#include "../abi.h"

namespace pk::cuda::sparse {

// Shorter rows are padded to this with zeros.
constexpr int kHeadSize = 512;
constexpr int kVectorElements = kVectorBytes / 2;
// One for each lane, so that a ballot says which of them are visible.
constexpr int kTileRows = kWarp;
// `merge` gives each part a lane.
constexpr int kMostParts = kWarp;

// One head's softmax over some rows. A row's weight is exp(logit - peak).
struct alignas(8) Softmax {
  float peak = -FLT_MAX;  // finite, so that the difference of two peaks is a number
  float total = 0;

  // What turns the weighted sum of all rows into the output. The sink joins only here: as the peak,
  // a large one would push the weights below fp16's range.
  PK_DEVICE float output_factor(const pk_tensor& sinks, int64_t head) const {
    const float sink = load_one(sinks, head * sinks.stride[0]);
    return total == 0 ? 0 : fast_reciprocal(total + fast_exp(sink - peak));
  }
};

struct Params {
  pk_sparse_attention_args a;
  float scale;
  uint32_t head_blocks;
  // How many blocks share out a query's tiles. With more than one, they leave these for `merge`.
  uint32_t parts;
  float* part_sums;       // [T, H, parts, D]
  Softmax* part_softmax;  // [T, H, parts]
};

PK_DEVICE uint16_t* head_data(const pk_tensor& tensor, int64_t query, int64_t head) {
  return static_cast<uint16_t*>(tensor.data) + query * tensor.stride[0] + head * tensor.stride[1];
}

}  // namespace pk::cuda::sparse
