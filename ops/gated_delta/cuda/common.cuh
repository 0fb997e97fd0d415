// What the chunked rule and the update share: their limits, and where a head's data lies.
#pragma once

#include "../../runtime/cuda/memory.cuh"
#include "../../runtime/cuda/slots.cuh"
#include "../validate.h"

namespace pk::cuda::delta {

// The state has this many rows in registers. Shorter keys are padded with zeros.
constexpr int kKeySize = 128;
// A column of the state never meets another, so each warp carries its own 16 through a sequence.
constexpr int kWarpColumns = 16;
constexpr int kVectorElements = kVectorBytes / 2;

inline pk_gated_delta_args supported(const pk_gated_delta_args* given, DeltaMode mode) {
  const pk_gated_delta_args a = validated(given, mode);
  const int64_t key_size = a.q.shape[3], value_size = a.v.shape[3];
  if (a.q.dtype == PK_FLOAT32) {
    throw Error{PK_UNSUPPORTED, "q, k and v are float32, expected bfloat16 or float16"};
  }
  if (key_size > kKeySize || (key_size | value_size) % kVectorElements) {
    throw Error{PK_UNSUPPORTED, "the head sizes are K = " + std::to_string(key_size) +
                                    " and V = " + std::to_string(value_size) +
                                    ", expected multiples of 8 with K at most 128"};
  }
  const bool aligned = rows_aligned(a.q, 4) && rows_aligned(a.k, 4) && rows_aligned(a.v, 4) &&
                       rows_aligned(a.out, 4);
  if (!aligned && a.q.shape[0] * a.q.shape[1] > 0) {
    throw Error{PK_UNSUPPORTED,
                "each head of q, k, v and out must start on a multiple of 16 bytes"};
  }
  return a;
}

// The offset of a head at the tile's first token, in a [B, T, H, ...] tensor.
PK_DEVICE int64_t head_offset(const pk_tensor& tensor, const Tile& tile, int head) {
  return row_offset(tensor, tile.span.batch, tile.first_row()) + head * tensor.stride[2];
}

PK_DEVICE uint16_t* head_data(const pk_tensor& tensor, const Tile& tile, int head) {
  return static_cast<uint16_t*>(tensor.data) + head_offset(tensor, tile, head);
}

PK_DEVICE int key_head_of(const pk_gated_delta_args& a, int head) {
  return head / (int(a.v.shape[2]) / int(a.q.shape[2]));
}

// max(x, 0) + log(1 + e) for e = exp(-|x|), where the logarithm is 2 atanh(e / (2 + e)) to within
// 2e-8. The hardware's logarithm would lose the small values that slow-decaying heads have.
PK_DEVICE float softplus(float x) {
  const float e = fast_exp(-fabsf(x)), s = e * fast_reciprocal(2 + e);
  float series = 0;
#pragma unroll
  for (int odd = 13; odd > 0; odd -= 2) series = fmaf(series, s * s, 2.0f / odd);
  return fmaf(series, s, fmaxf(x, 0));
}

struct Gates {
  float g;  // the log decay
  float beta;
};

// Those of the tile's token `t`, which may have come as raw projections.
PK_DEVICE Gates load_gates(const pk_gated_delta_args& a, const Tile& tile, int t, int head) {
  float g = load_one(a.g, head_offset(a.g, tile, head) + t * a.g.stride[1]);
  float beta = load_one(a.beta, head_offset(a.beta, tile, head) + t * a.beta.stride[1]);
  if (a.A_log.dtype != PK_ABSENT) {
    if (a.dt_bias.dtype != PK_ABSENT) g += load_one(a.dt_bias, head * a.dt_bias.stride[0]);
    g = -fast_exp(load_one(a.A_log, head * a.A_log.stride[0])) * softplus(g);
  }
  if (a.use_beta_sigmoid_in_kernel) {
    beta = (a.allow_neg_eigval ? 2.0f : 1.0f) * fast_reciprocal(1 + fast_exp(-beta));
  }
  return {g, beta};
}

// Gives zeros in one warp's columns of the output.
PK_DEVICE void clear_output(const pk_tensor& out, const Tile& tile, int head, int first_column) {
  const int column = first_column + lane_index() % 2 * kVectorElements;
  if (column >= out.shape[3]) return;
  uint16_t* data = head_data(out, tile, head) + column;
#pragma unroll 1
  for (int64_t t = lane_index() / 2; t < tile.length; t += kWarp / 2) {
    store_words(data + t * out.stride[1], Vector{});
  }
}

}  // namespace pk::cuda::delta
