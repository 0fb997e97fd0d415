// RMSNorm and a SiLU gate. x and the gate are read once, and wait in registers for the row's sum.
//
// A thread holds four 16-byte vectors of x.
//
// In `norm_narrow` those are the same columns of four rows, so they share their weights. A row is a
// group of neighbouring lanes, and its sum is a few shuffles. Without a norm nothing is summed, so
// this kernel also takes rows of any width, cut into strips.
//
// In `norm_wide` a block is one row, and its warps add their sums in shared memory.
//
// A third, slower kernel takes the rest: odd widths, unaligned rows, and rows too wide for a block.
#include "../../runtime/cuda/memory.cuh"
#include "../validate.h"

namespace pk::cuda::norm {

// 20 warps or more with 4 vectors each keep 40 KiB of loads in flight on a multiprocessor.
constexpr int kVectors = 4;
constexpr int kNarrowThreads = 128;
constexpr int kResidentNarrowBlocks = 8;
// This leaves a thread 80 registers. With 64, its 32 weights would spill.
constexpr int kMostWideThreads = 768;

__host__ __device__ constexpr int vector_length(int dtype) {
  return kVectorBytes / (dtype == PK_FLOAT32 ? 4 : 2);
}

struct Params {
  pk_tensor x, weight, gate, out;
  float eps, weight_offset, inverse_width;
  // For `norm_narrow`: a row is `strips` strips, and a strip is 2^lane_bits vectors.
  int lane_bits;
  uint32_t strips;
};

// Where a thread's vectors are: the first, and the step from each to the next.
struct Places {
  int64_t row;
  int column;
  int row_step, column_step;

  PK_DEVICE bool has(const pk_tensor& tensor, int v) const {
    return row + v * row_step < tensor.shape[0] && column + v * column_step < tensor.shape[1];
  }

  template <int kDtype>
  PK_DEVICE void* address(const pk_tensor& tensor, int v) const {
    const int64_t at = (row + v * row_step) * tensor.stride[0] + column + v * column_step;
    return static_cast<char*>(tensor.data) + at * (kVectorBytes / vector_length(kDtype));
  }
};

// A thread's share of x, of the gate or of the result, as it is in memory. Past the end it is
// zeros.
template <int kDtype>
struct Share {
  static constexpr int kLength = vector_length(kDtype);
  Vector vectors[kVectors] = {};

  PK_DEVICE void load(const pk_tensor& tensor, const Places& places) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      load_streaming(vectors[v], places.address<kDtype>(tensor, v), places.has(tensor, v));
    }
  }

  PK_DEVICE float at(int v, int i) const {
    if constexpr (kDtype == PK_FLOAT32) return __uint_as_float(vectors[v].word[i]);
    return unpack(kDtype, vectors[v].word[i / 2], i % 2);
  }

  PK_DEVICE float squares(int v) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kLength; ++i) sum = fmaf(at(v, i), at(v, i), sum);
    return sum;
  }
};

// Gates vector `v` of the result, rounds it and stores it.
template <int kDtype, int kLength>
PK_DEVICE void finish(const Params& p, const Places& places, int v, float (&values)[kLength],
                      const Share<kDtype>& gate) {
  if (p.gate.dtype != PK_ABSENT) {
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[i] *= silu(gate.at(v, i));
  }
  Vector rounded;
#pragma unroll
  for (int w = 0; w < kVectorBytes / 4; ++w) {
    if constexpr (kDtype == PK_FLOAT32) {
      rounded.word[w] = __float_as_uint(values[w]);
    } else {
      rounded.word[w] = pack(kDtype, values[2 * w], values[2 * w + 1]);
    }
  }
  store_words(places.address<kDtype>(p.out, v), rounded, places.has(p.out, v));
}

// The weights under a thread's first kRuns vectors. They pass through L1, where blocks share them.
template <int kRuns, int kLength>
PK_DEVICE void load_weights(float (&weights)[kRuns][kLength], const Params& p,
                            const Places& places) {
  const auto column = [&](int v) { return places.column + v * places.column_step; };
  load(weights, runs(p.weight, 1, column, [&](int v) { return column(v) < p.weight.shape[0]; }));
#pragma unroll
  for (int n = 0; n < kRuns * kLength; ++n) weights[n / kLength][n % kLength] += p.weight_offset;
}

PK_DEVICE float inverse_rms(const Params& p, float squares) {
  return rsqrtf(fmaf(squares, p.inverse_width, p.eps));
}

using WarpSums = float[kMostWideThreads / kWarp];

PK_DEVICE float sum_block(float value, WarpSums& sums) {
  value = sum_lanes(value, 1, kWarp);
  if (lane_index() == 0) sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  return sum_lanes(lane_index() < blockDim.x / kWarp ? sums[lane_index()] : 0, 1, kWarp);
}

template <int kDtype>
__global__ void __launch_bounds__(kNarrowThreads, kResidentNarrowBlocks)
    norm_narrow(const __grid_constant__ Params p) {
  constexpr int kLength = vector_length(kDtype);
  const int lanes = 1 << p.lane_bits, rows_abreast = kNarrowThreads >> p.lane_bits;
  const int strip = blockIdx.x % p.strips;
  const int64_t first_row = int64_t{blockIdx.x / p.strips} * kVectors * rows_abreast;
  const Places places = {first_row + (threadIdx.x >> p.lane_bits),
                         (strip * lanes + int(threadIdx.x & (lanes - 1))) * kLength, rows_abreast,
                         0};
  Share<kDtype> x, gate;
  x.load(p.x, places);
  if (p.gate.dtype != PK_ABSENT) gate.load(p.gate, places);

  const bool normalises = p.weight.dtype != PK_ABSENT;
  float weights[1][kLength] = {};
  if (normalises) load_weights(weights, p, places);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    float values[kLength];
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[i] = x.at(v, i);
    if (normalises) {
      const float factor = inverse_rms(p, sum_lanes(x.squares(v), 1, lanes));
#pragma unroll
      for (int i = 0; i < kLength; ++i) values[i] = values[i] * factor * weights[0][i];
    }
    finish(p, places, v, values, gate);
  }
}

template <int kDtype>
__global__ void __launch_bounds__(kMostWideThreads, 1) norm_wide(const __grid_constant__ Params p) {
  constexpr int kLength = vector_length(kDtype);
  const Places places = {blockIdx.x, int(threadIdx.x) * kLength, 0, int(blockDim.x) * kLength};
  Share<kDtype> x, gate;
  x.load(p.x, places);
  float values[kVectors][kLength];
  load_weights(values, p, places);

  // Weighting x before the sum is known frees its registers for the gate.
  float squares = 0;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    squares += x.squares(v);
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[v][i] *= x.at(v, i);
  }
  if (p.gate.dtype != PK_ABSENT) gate.load(p.gate, places);
  __shared__ WarpSums sums;
  const float factor = inverse_rms(p, sum_block(squares, sums));
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
#pragma unroll
    for (float& value : values[v]) value *= factor;
    finish(p, places, v, values[v], gate);
  }
}

__global__ void __launch_bounds__(kMostWideThreads, 1)
    norm_wide_any(const __grid_constant__ Params p) {
  const auto at = [](const pk_tensor& t, int column) { return blockIdx.x * t.stride[0] + column; };
  const int width = p.x.shape[1];
  const bool normalises = p.weight.dtype != PK_ABSENT;
  float factor = 1;
  if (normalises) {
    float squares = 0;
#pragma unroll 1
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
      const float value = load_one(p.x, at(p.x, column));
      squares = fmaf(value, value, squares);
    }
    __shared__ WarpSums sums;
    factor = inverse_rms(p, sum_block(squares, sums));
  }
#pragma unroll 1
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    float value = load_one(p.x, at(p.x, column)) * factor;
    if (normalises) value *= load_one(p.weight, column * p.weight.stride[0]) + p.weight_offset;
    if (p.gate.dtype != PK_ABSENT) value *= silu(load_one(p.gate, at(p.gate, column)));
    store_one(p.out, at(p.out, column), value);
  }
}

// ---- The host ----

int wide_threads(int64_t pieces) { return ceil_div(pieces, kVectors * kWarp) * kWarp; }

template <int kDtype>
void launch(const Device& device, Params p) {
  constexpr int kLength = vector_length(kDtype);
  const int64_t rows = p.x.shape[0], width = p.x.shape[1], vectors = width / kLength;
  const bool in_vectors = width % kLength == 0 && is_dense(p.weight, 1, 1) &&
                          rows_aligned(p.x, 2) && rows_aligned(p.gate, 2) && rows_aligned(p.out, 2);
  if (in_vectors && (vectors <= kWarp || !present(p.weight))) {
    while (1 << p.lane_bits < std::min<int64_t>(vectors, kNarrowThreads)) ++p.lane_bits;
    p.strips = ceil_div(vectors, 1 << p.lane_bits);
    const int64_t tiles = ceil_div(rows, kVectors * kNarrowThreads >> p.lane_bits);
    device.launch(norm_narrow<kDtype>, p, tiles * p.strips, kNarrowThreads);
  } else if (in_vectors && wide_threads(vectors) <= kMostWideThreads) {
    device.launch(norm_wide<kDtype>, p, rows, wide_threads(vectors));
  } else {
    device.launch(norm_wide_any, p, rows, std::min(wide_threads(width), kMostWideThreads));
  }
}

void run(const pk_gated_norm_args& a, const pk_context& context) {
  const Device device(context);
  // An absent tensor's other fields may hold anything.
  const auto given = [](const pk_tensor& t) { return present(t) ? t : pk_tensor{}; };
  const Params p = {a.x,          given(a.weight),        given(a.gate),      a.out,
                    float(a.eps), float(a.weight_offset), 1.0f / a.x.shape[1]};
  if (a.x.dtype == PK_BFLOAT16) return launch<PK_BFLOAT16>(device, p);
  if (a.x.dtype == PK_FLOAT16) return launch<PK_FLOAT16>(device, p);
  launch<PK_FLOAT32>(device, p);
}

}  // namespace pk::cuda::norm

PK_ENTRY_POINTS(pk_private_gated_norm, pk_gated_norm_args,
                pk::PlainCall(pk::cuda::norm::run, pk::validated_with_silu(args), context))
