// Joins the parts of a query's attention. A block is one head, and a thread has four columns.
#pragma once

#include "plan.cuh"

namespace pk::cuda::sparse {

constexpr int kMergeThreads = kHeadSize / 4;

__global__ void __launch_bounds__(kMergeThreads) merge(const __grid_constant__ Params p) {
  const pk_sparse_attention_args& a = p.a;
  const uint32_t heads = a.q.shape[1], query = blockIdx.x / heads, head = blockIdx.x % heads;
  const int size = a.q.shape[2], column = 4 * threadIdx.x;
  const int64_t first = int64_t{blockIdx.x} * p.parts;

  const Softmax own = lane_index() < p.parts ? p.part_softmax[first + lane_index()] : Softmax{};
  const float peak = max_lanes(own.peak, 1, kWarp), fade = fast_exp(own.peak - peak);
  const Softmax whole = {peak, sum_lanes(own.total * fade, 1, kWarp)};
  const float factor = whole.output_factor(a.sinks, head);

  // Several loads are in flight at once, or each part would cost a trip to L2.
  constexpr int kBatch = 8;
  float sums[4] = {};
#pragma unroll 1
  for (uint32_t part = 0; part < p.parts; part += kBatch) {
    Vector values[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      load_streaming(values[i], p.part_sums + (first + part + i) * size + column,
                     part + i < p.parts && column < size);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = __shfl_sync(kAllLanes, fade, part + i);
#pragma unroll
      for (int c = 0; c < 4; ++c) sums[c] += weight * __uint_as_float(values[i].word[c]);
    }
  }
  const Words<2> rounded = {pack(a.out.dtype, sums[0] * factor, sums[1] * factor),
                            pack(a.out.dtype, sums[2] * factor, sums[3] * factor)};
  store_words(head_data(a.out, query, head) + column, rounded, column < size);
}

}  // namespace pk::cuda::sparse
