// The part of the chunked rule that needs no state: one Record for each chunk and head.
//
// A block is one warp. It multiplies out K K^T and Q K^T on tensor cores, once for the value heads
// that share those keys. Then, for each head, lane j solves for column j in fp32.
#pragma once

#include "../../runtime/cuda/mma.cuh"
#include "plan.cuh"

namespace pk::cuda::delta {

// Covers Qwen3.5's groups of 1 to 3 heads, while a wide group still spreads over many warps.
constexpr int kHeadsPerWarp = 4;
constexpr int kResidentPrepareBlocks = 12;

// Only the lower triangles are filled. A pitch of 40 spreads a result's rows over the banks.
struct Products {
  alignas(16) float kk[kChunk][40];
  alignas(16) float qk[kChunk][40];
  float qq[kChunk];
};

// What every lane needs to know of token i.
struct alignas(16) TokenFactors {
  float strength;  // beta, over |k|^2 if keys are normalised
  float decay;
  float query;  // scale, over |q| if queries are normalised
};

// A dot product does not care about the order of its terms, so any 16 bytes of a row can serve as
// a lane's share of two steps of mma. They come straight from global memory.
template <int kDtype>
PK_DEVICE void multiply_keys(Products& out, const pk_gated_delta_args& a, const Tile& chunk,
                             int key_head) {
  const int row = lane_index() / 4, pair = lane_index() % 4;
  const uint16_t* keys = head_data(a.k, chunk, key_head);
  const uint16_t* queries = head_data(a.q, chunk, key_head);
  float kk[2][4][4] = {}, qk[2][4][4] = {}, qq[4][4] = {};
#pragma unroll
  for (int first = 0; first < kKeySize; first += 4 * kVectorElements) {
    const int element = first + pair * kVectorElements;
    Vector k[4] = {}, q[4] = {};
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int token = 8 * n + row;
      const bool valid = token < int(chunk.length) && element < int(a.k.shape[3]);
      load_streaming(k[n], keys + token * a.k.stride[1] + element, valid);
      load_streaming(q[n], queries + token * a.q.stride[1] + element, valid);
    }
#pragma unroll
    for (int w = 0; w < 4; w += 2) {
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const Vector &k0 = k[2 * m], &k1 = k[2 * m + 1], &q0 = q[2 * m], &q1 = q[2 * m + 1];
        const uint32_t k_rows[4] = {k0.word[w], k1.word[w], k0.word[w + 1], k1.word[w + 1]};
        const uint32_t q_rows[4] = {q0.word[w], q1.word[w], q0.word[w + 1], q1.word[w + 1]};
#pragma unroll
        for (int n = 0; n < 2 * m + 2; ++n) {
          mma<kDtype>(kk[m][n], k_rows, k[n].word[w], k[n].word[w + 1]);
          mma<kDtype>(qk[m][n], q_rows, k[n].word[w], k[n].word[w + 1]);
          if (n / 2 == m) mma<kDtype>(qq[n], q_rows, q[n].word[w], q[n].word[w + 1]);
        }
      }
    }
  }

#pragma unroll
  for (int group = 0; group < 4; ++group) {
    const int i = 8 * group + row, m = group / 2, half = group % 2 * 2;
#pragma unroll
    for (int n = 0; n <= group; ++n) {
      const int j = 8 * n + 2 * pair;
      *reinterpret_cast<float2*>(&out.kk[i][j]) = {kk[m][n][half], kk[m][n][half + 1]};
      *reinterpret_cast<float2*>(&out.qk[i][j]) = {qk[m][n][half], qk[m][n][half + 1]};
    }
    if (pair == row / 2) out.qq[i] = row % 2 ? qq[group][half + 1] : qq[group][half];
  }
}

// The dot product of the first `count` entries. All lanes read the same row, which is a broadcast.
PK_DEVICE float dot(const float* row, const float (&column)[kChunk], int count) {
  float sum = 0;
#pragma unroll
  for (int m = 0; m < kChunk; m += 4) {
    if (m >= count) continue;
    const float4 four = *reinterpret_cast<const float4*>(row + m);
    const float entries[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if (m + e < count) sum = fmaf(entries[e], column[m + e], sum);
    }
  }
  return sum;
}

// Stores rows 8 * group and on of this lane's column.
template <int kDtype>
PK_DEVICE void store_rows(Triangle& triangle, int group, const float* rows, float factor) {
  const int j = lane_index();
  Vector v;
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    v.word[w] = pack(kDtype, rows[2 * w] * factor, rows[2 * w + 1] * factor);
  }
  const bool nonzero = j / 16 <= group / 2;
  store_words(&triangle.block[group / 2 + j / 16][group % 2][j % 16], v, nonzero);
}

// Forward substitution for this lane's column of T, and from it the columns of U and P.
template <int kDtype>
PK_DEVICE void solve(Record& record, const Products& products, const TokenFactors* tokens,
                     float key_norm, float beta) {
  const int j = lane_index();
  float column[kChunk];  // T[i][j] over |k_i|
  float mixed[kChunk];
  float decay = 1;  // from token j to token i: a running product, which cannot cancel or overflow
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const TokenFactors token = tokens[i];
    column[i] = fmaf(-token.strength, dot(products.kk[i], column, i), i == j ? key_norm : 0);
    if (i > j) decay *= token.decay;
    mixed[i] = token.query * decay * dot(products.qk[i], column, i + 1);
    if (i % 8 == 7) store_rows<kDtype>(record.to_output, i / 8, &mixed[i - 7], beta);
  }
#pragma unroll
  for (int group = 0; group < 4; ++group) {
    store_rows<kDtype>(record.to_state, group, &column[8 * group], decay * beta);
  }
}

PK_DEVICE float cumulative_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

template <int kDtype>
__global__ void __launch_bounds__(kWarp, kResidentPrepareBlocks)
    prepare(const __grid_constant__ ChunkParams p) {
  __shared__ Products products;
  __shared__ TokenFactors tokens[kChunk];
  const pk_gated_delta_args& a = p.a;
  check_slots(a.state_indices, p.checked_slots, 1, a.states.shape[0], a.pad_slot_id);
  const uint32_t heads = a.v.shape[2], key_heads = a.q.shape[2], group = heads / key_heads;
  const uint32_t parts = ceil_div(group, kHeadsPerWarp);
  const uint32_t number = blockIdx.x / (parts * key_heads);
  const int key_head = blockIdx.x / parts % key_heads;
  const int first_head = key_head * group + blockIdx.x % parts * kHeadsPerWarp;
  const int end_head = min(first_head + kHeadsPerWarp, int((key_head + 1) * group));
  const Tile chunk = p.chunks.find(number);
  if (!chunk.exists || chunk.length == 0 || is_padding(a, chunk)) return;

  multiply_keys<kDtype>(products, a, chunk, key_head);
  __syncwarp();
  const int t = lane_index();
  const float key_norm = a.l2norm ? inverse_norm(products.kk[t][t]) : 1.0f;
  const float query_scale = p.scale * (a.l2norm ? inverse_norm(products.qq[t]) : 1.0f);

#pragma unroll 1
  for (int head = first_head; head < end_head; ++head) {
    const auto [g, beta] = t < chunk.length ? load_gates(a, chunk, t, head) : Gates{};
    Record& record = p.records[int64_t(number) * heads + head];
    const float decay_so_far = fast_exp(cumulative_sum(g));
    record.key_factor[t] = decay_so_far * key_norm;
    record.query_factor[t] = decay_so_far * query_scale;
    const float chunk_decay = __shfl_sync(kAllLanes, decay_so_far, kChunk - 1);
    if (t < 8) record.decay[t] = chunk_decay;

    *reinterpret_cast<float4*>(&tokens[t]) = {beta * key_norm * key_norm, fast_exp(g), query_scale};
    __syncwarp();
    solve<kDtype>(record, products, tokens, key_norm, beta);
    __syncwarp();
  }
}

}  // namespace pk::cuda::delta
