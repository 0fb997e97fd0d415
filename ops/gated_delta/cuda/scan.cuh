// The sequential part of the chunked rule: carries the state through a segment, chunk by chunk.
//
// A warp keeps its 16 columns of S transposed, in fp32 mma accumulators. In that layout each result
// is already an operand of the next product, so nothing of the state passes through shared memory
// and warps never wait for each other's results. They share only the inputs, which arrive by
// cp.async two chunks ahead, at one barrier a chunk.
//
// Tensor cores read S, R and U R in the inputs' dtype, and in fp16 any of them may overflow. That
// always shows in U R, before the state has changed. The rule is linear in a column's S and V, so
// that column is then scaled down and the chunk done again.
#pragma once

#include "../../runtime/cuda/mma.cuh"
#include "plan.cuh"

namespace pk::cuda::delta {

constexpr int kScanThreads = kScanWarps * kWarp;
constexpr int kResidentScanBlocks = 2;
// A chunk takes about as long as a load from DRAM, so one chunk ahead would not hide it. Three
// stages fit the 99 KiB that a block may have on sm_86, sm_89 and sm_120.
constexpr int kStages = 3;

// 16 bytes of padding put any 8 neighbouring rows into different banks.
template <int kWidth>
using SharedTile = uint16_t[kChunk][kWidth + kVectorElements];

struct Stage {
  Record record;
  SharedTile<kKeySize> k;
  SharedTile<kKeySize> q;
  SharedTile<kBlockColumns> v;  // later the output, on its way to 16-byte stores
};

constexpr int kScanSharedBytes = kStages * sizeof(Stage);

// Results of mma, side by side: S^T is 16 x kKeySize.
using State = float[kKeySize / 8][4];

// One thread's share in copying a tile of each chunk. What lies outside the tensor becomes zero.
template <int kWidth>
class TileCopier {
 public:
  PK_DEVICE TileCopier(const uint16_t* data, int64_t stride, int width)
      : from_(data + row() * stride + column()), step_(kRows * stride), inside_(column() < width) {}

  PK_DEVICE void copy_next(SharedTile<kWidth>& tile, int tokens) {
#pragma unroll
    for (int first = 0; first < kChunk; first += kRows, from_ += step_) {
      copy_async(&tile[first + row()][column()], from_, inside_ && first + row() < tokens);
    }
  }

 private:
  static constexpr int kVectors = kWidth / kVectorElements, kRows = kScanThreads / kVectors;
  static PK_DEVICE int row() { return threadIdx.x / kVectors; }
  static PK_DEVICE int column() { return threadIdx.x % kVectors * kVectorElements; }

  const uint16_t* from_;
  int64_t step_;
  bool inside_;
};

template <int kBytes>
PK_DEVICE void copy_record(Record& to, const Record* from) {
#pragma unroll
  for (int first = 0; first < kBytes; first += kScanThreads * kVectorBytes) {
    const int at = first + threadIdx.x * kVectorBytes;
    if (at < kBytes) {
      copy_async(reinterpret_cast<char*>(&to) + at, reinterpret_cast<const char*>(from) + at);
    }
  }
}

// A warp's columns of a chunk, transposed: as results for each 8 tokens, or as operands for
// each 16.
using Sums = float[kChunk / 8][4];
using Operands = uint32_t[kChunk / 16][4];

// What this lane's two columns are multiplied by during a chunk, and the inverses: powers of two.
struct ColumnScales {
  float down[2] = {1, 1};
  float up[2] = {1, 1};
};

// K S and Q S.
template <int kDtype, bool kOutputs>
PK_DEVICE void read_state(Sums& recalled, Sums& out, const State& state, const Stage& stage) {
#pragma unroll
  for (int step = 0; step < kKeySize / 16; ++step) {
    uint32_t s[4], k[4], q[4];
    to_operand<kDtype>(s, state[2 * step], state[2 * step + 1]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      load_matrices(k, across_first(stage.k, 16 * half, 16 * step));
      multiply<kDtype>(&recalled[2 * half], s, k);
      if constexpr (kOutputs) {
        load_matrices(q, across_first(stage.q, 16 * half, 16 * step));
        multiply<kDtype>(&out[2 * half], s, q);
      }
    }
  }
}

// The factors of this lane's two tokens in a group of 8.
PK_DEVICE float2 factor_pair(const float (&factors)[kChunk], int group) {
  return *reinterpret_cast<const float2*>(&factors[8 * group + lane_index() % 4 * 2]);
}

// R = V - diag(a) K S.
template <int kDtype>
PK_DEVICE void find_residual(Operands& residual, const Sums& recalled, const Stage& stage,
                             int column, const ColumnScales& scales) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t v[4];
    load_matrices_transposed(v, across_first(stage.v, 16 * half, column));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int group = 2 * half + i / 2;
      const float2 a = factor_pair(stage.record.key_factor, group);
      const float* pair = &recalled[group][i % 2 * 2];
      const float down = scales.down[i % 2];
      residual[half][i] = pack(kDtype, fmaf(-a.x, pair[0], down * unpack(kDtype, v[i], 0)),
                               fmaf(-a.y, pair[1], down * unpack(kDtype, v[i], 1)));
    }
  }
}

// sums += M R.
template <int kDtype>
PK_DEVICE void mix_tokens(Sums& sums, const Triangle& matrix, const Operands& residual) {
  const int lane = lane_index();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int earlier = 0; earlier <= half; ++earlier) {
      uint32_t m[4];
      load_matrices_transposed(m, &matrix.block[half + earlier][lane / 16][lane % 16]);
      multiply<kDtype>(&sums[2 * half], residual[earlier], m);
    }
  }
}

// U R.
template <int kDtype>
PK_DEVICE void find_written(Operands& written, const Operands& residual, const Record& record) {
  Sums sums = {};
  mix_tokens<kDtype>(sums, record.to_state, residual);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    to_operand<kDtype>(written[half], sums[2 * half], sums[2 * half + 1]);
  }
}

template <int kCount>
PK_DEVICE void scale_columns(float (&sums)[kCount][4], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) sums[i / 4][i % 4] *= factors[i / 2 % 2];
}

// Scales down the columns whose fp16 U R is not finite, and says whether there were any. One that
// no scale mends had a NaN or an infinity in its inputs.
PK_DEVICE bool shrink_overflowed(State& state, ColumnScales& scales, const Operands& written) {
  constexpr float kStep = 0x1p8f, kMostScale = 0x1p112f;
  // Adding one to an exponent of all ones carries into the sign.
  constexpr uint32_t kExponents = 0x7c007c00, kOnes = 0x04000400, kSigns = 0x80008000;
  uint32_t carries[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) carries[i % 2] |= (written[i / 4][i % 4] & kExponents) + kOnes;
  uint32_t lanes[2];
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    lanes[c] = __ballot_sync(kAllLanes, (carries[c] & kSigns) && scales.up[c] < kMostScale);
  }
  if (!(lanes[0] | lanes[1])) return false;

  float factors[2];
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    // Four neighbouring lanes share a column.
    const bool overflowed = lanes[c] >> (lane_index() & ~3) & 0xf;
    factors[c] = overflowed ? 1 / kStep : 1;
    scales.down[c] *= factors[c];
    scales.up[c] *= overflowed ? kStep : 1;
  }
  scale_columns(state, factors);
  return true;
}

// S = decay * S + K^T U R.
template <int kDtype>
PK_DEVICE void advance_state(State& state, const Operands& written, const Stage& stage) {
  const float decay = stage.record.decay[0];
  scale_columns(state, {decay, decay});
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int step = 0; step < kKeySize / 16; ++step) {
      uint32_t k[4];
      load_matrices_transposed(k, down_first(stage.k, 16 * half, 16 * step));
      multiply<kDtype>(&state[2 * step], written[half], k);
    }
  }
}

// O = diag(b) Q S + P R.
template <int kDtype>
PK_DEVICE void finish_output(Sums& out, const Operands& residual, const Record& record) {
#pragma unroll
  for (int group = 0; group < 4; ++group) {
    const float2 b = factor_pair(record.query_factor, group);
#pragma unroll
    for (int i = 0; i < 4; ++i) out[group][i] *= i % 2 ? b.y : b.x;
  }
  mix_tokens<kDtype>(out, record.to_output, residual);
}

template <int kDtype, bool kOutputs>
PK_DEVICE void run_chunk(State& state, Sums& out, const Stage& stage, int column) {
  constexpr bool kMayOverflow = kDtype == PK_FLOAT16;
  ColumnScales scales;
  Operands written;
  int attempts = 0;
  do {
    Sums recalled = {};
    Operands residual;
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) out[i / 4][i % 4] = 0;
    read_state<kDtype, kOutputs>(recalled, out, state, stage);
    find_residual<kDtype>(residual, recalled, stage, column, scales);
    if constexpr (kOutputs) finish_output<kDtype>(out, residual, stage.record);
    find_written<kDtype>(written, residual, stage.record);
    ++attempts;
  } while (kMayOverflow && shrink_overflowed(state, scales, written));
  advance_state<kDtype>(state, written, stage);
  if (attempts > 1) {
    scale_columns(state, scales.up);
    scale_columns(out, scales.up);
  }
}

// Transposes the output through the warp's own part of `tile`, and stores 16 bytes a lane.
template <int kDtype>
PK_DEVICE void store_output(uint16_t* to, int64_t stride, int tokens, int columns, const Sums& out,
                            SharedTile<kBlockColumns>& tile, int first_column) {
  // Where 8 tokens of one column go. The rotation keeps both steps below free of bank conflicts.
  const auto place = [&](int group, int column) {
    const int side = column / 8;
    return &tile[8 * group + (column + side + group % 2 * 4) % 8][first_column + 8 * side];
  };
  const int lane = lane_index(), row = lane / 4, pair = lane % 4;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float* values = &out[i / 2][i % 2 * 2];
    auto* words = reinterpret_cast<uint32_t*>(place(i / 2, i % 2 * 8 + row));
    words[pair] = pack(kDtype, values[0], values[1]);
  }
  __syncwarp();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    // A lane receives rows 2 * pair and the next of each matrix. Those are chosen to be 8
    // neighbouring columns of one token.
    const int receiver = lane % 8 / 2, column = receiver % 2 * 8 + lane / 8 * 2 + lane % 2;
    Vector v;
    load_matrices_transposed(v.word, place(2 * half + receiver / 2, column));
    const int token = 16 * half + pair / 2 * 8 + row, side = pair % 2 * 8;
    store_words(to + token * stride + side, v, token < tokens && side < columns);
  }
}

// A lane's part of the state, as pairs of neighbouring rows.
using StatePairs = float[kKeySize / 4][2];

PK_DEVICE int pair_row(int pair) { return pair / 2 * 8 + lane_index() % 4 * 2; }
PK_DEVICE int pair_column(int pair) { return pair % 2 * 8 + lane_index() / 4; }

PK_DEVICE auto state_runs(const StateRef& ref, int first_column) {
  const pk_tensor& tensor = *ref.tensor;
  const int rows = ref.exists ? tensor.shape[2] : 0, columns = tensor.shape[3] - first_column;
  const int64_t first = ref.at(pair_row(0), first_column + pair_column(0));
  const int64_t down = 8 * tensor.stride[2], across = 8 * tensor.stride[3];
  return runs(
      tensor, tensor.stride[2],
      [=](int pair) { return first + pair / 2 * down + pair % 2 * across; },
      [=](int pair) { return pair / 2 * 8 < rows && pair % 2 * 8 < columns; });
}

// Carries `state` through a segment. It sees the value columns from `first_column` on, or zeros
// where that is past the last.
template <int kDtype, bool kOutputs>
PK_DEVICE void scan_segment(StatePairs& pairs, const ChunkParams& p, const Tile& segment, int head,
                            int first_column) {
  extern __shared__ Stage stages[];
  const pk_gated_delta_args& a = p.a;
  const int key_head = key_head_of(a, head), columns = a.v.shape[3] - first_column;
  const int column = threadIdx.x / kWarp * kWarpColumns;
  const int64_t first_chunk =
      p.chunks.first_number(segment.sequence, segment.span) + segment.offset / kChunk;

  const Record* record = p.records + first_chunk * a.v.shape[2] + head;
  TileCopier<kKeySize> k(head_data(a.k, segment, key_head), a.k.stride[1], a.k.shape[3]);
  TileCopier<kKeySize> q(head_data(a.q, segment, key_head), a.q.stride[1], a.q.shape[3]);
  TileCopier<kBlockColumns> v(head_data(a.v, segment, head) + first_column, a.v.stride[1], columns);
  const auto fetch = [&](Stage& stage, int tokens) {
    if (tokens > 0) {
      copy_record<kOutputs ? sizeof(Record) : offsetof(Record, to_output)>(stage.record, record);
      record += a.v.shape[2];
      k.copy_next(stage.k, tokens);
      if constexpr (kOutputs) q.copy_next(stage.q, tokens);
      v.copy_next(stage.v, tokens);
    }
    commit_copies();
  };

  int tokens = segment.length;
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) fetch(stages[i], tokens - i * kChunk);
  uint16_t* to = head_data(a.out, segment, head) + first_column + column;
  State state;
#pragma unroll
  for (int i = 0; i < kKeySize / 2; ++i) state[i / 4][i % 4] = pairs[i / 2][i % 2];

  for (int current = 0, free = kStages - 1; tokens > 0; tokens -= kChunk) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    fetch(stages[free], tokens - (kStages - 1) * kChunk);
    Stage& stage = stages[current];
    free = current;
    current = current + 1 == kStages ? 0 : current + 1;

    Sums out;
    run_chunk<kDtype, kOutputs>(state, out, stage, column);
    if constexpr (kOutputs) {
      store_output<kDtype>(to, a.out.stride[1], tokens, columns - column, out, stage.v, column);
      to += kChunk * a.out.stride[1];
    }
  }
#pragma unroll
  for (int i = 0; i < kKeySize / 2; ++i) pairs[i / 2][i % 2] = state[i / 4][i % 4];
}

// Blocks that share keys are neighbours, so they find them in L2.
struct ScanBlock {
  uint32_t segment;
  int head;
  int first_column;
  int warp_column;
};

PK_DEVICE ScanBlock find_scan_block(uint32_t heads, uint32_t columns) {
  const uint32_t slices = ceil_div(columns, kBlockColumns);
  const int first_column = blockIdx.x % slices * kBlockColumns;
  return {blockIdx.x / (slices * heads), int(blockIdx.x / slices % heads), first_column,
          first_column + int(threadIdx.x) / kWarp * kWarpColumns};
}

template <int kDtype>
__global__ void __launch_bounds__(kScanThreads, kResidentScanBlocks)
    scan(const __grid_constant__ ChunkParams p) {
  const pk_gated_delta_args& a = p.a;
  const auto [number, head, first_column, warp_column] =
      find_scan_block(a.v.shape[2], a.v.shape[3]);
  const Tile segment = p.segments.find(number);
  if (!segment.exists || (segment.length == 0 && a.states.dtype != PK_ABSENT)) return;
  if (is_padding(a, segment)) return clear_output(a.out, segment, head, warp_column);

  const bool split = p.maps.dtype != PK_ABSENT;
  const StateRef start =
      split ? state_in(p.maps, number, head) : initial_state(a, segment.sequence, head);
  StatePairs state;
  load(state, state_runs(start, (split ? kKeySize : 0) + warp_column));
  scan_segment<kDtype, true>(state, p, segment, head, first_column);
  if (segment.is_last())
    store(state, state_runs(final_state(a, segment.sequence, head), warp_column));
}

// Finds each segment's map [M | B], by scanning [I | 0] against the values [0 | V].
template <int kDtype>
__global__ void __launch_bounds__(kScanThreads, kResidentScanBlocks)
    summarise(const __grid_constant__ ChunkParams p) {
  const pk_gated_delta_args& a = p.a;
  const auto [number, head, first_column, warp_column] =
      find_scan_block(a.v.shape[2], p.maps.shape[3]);
  const Tile segment = p.segments.find(number);
  if (!segment.exists || segment.is_last() || is_padding(a, segment)) return;

  StatePairs state;
#pragma unroll
  for (int i = 0; i < kKeySize / 2; ++i) {
    state[i / 2][i % 2] = pair_row(i / 2) + i % 2 == warp_column + pair_column(i / 2);
  }
  const int first_value = first_column < kKeySize ? a.v.shape[3] : first_column - kKeySize;
  scan_segment<kDtype, false>(state, p, segment, head, first_value);
  auto map = state_runs(state_in(p.maps, number, head), warp_column);
  // Known here, and it spares the code for other layouts.
  map.dtype = PK_FLOAT32;
  store(state, map);
}

}  // namespace pk::cuda::delta
