// One block's attention: one query, up to 64 of its heads, and its rows a tile of 32 at a time.
//
// The fp32 sums of 64 heads take half of a multiprocessor's registers, and q would take most of
// sm_86's shared memory. So a warp owns a slice of 128 columns of up to 32 heads, and keeps both
// its sums and its q in registers. For each tile, with a barrier before each step:
//
//   score        every warp multiplies its slice of q and of the rows, for a quarter of each logit
//   weigh        one warp for each 8 heads adds up the quarters, and advances the online softmax
//   accumulate   every warp adds the weights times its slice of the rows to its sums
//
// Meanwhile cp.async gathers the next tile. No step mixes heads, so a head's bits do not depend on
// how many a block has.
#pragma once

#include "gather.cuh"

namespace pk::cuda::sparse {

constexpr int kSliceColumns = 128;
constexpr int kSlices = kHeadSize / kSliceColumns;
// The peak rises only for a logit that passes it by this much, so most tiles need not rescale the
// sums. Weights then reach e^4, far within fp16's range.
constexpr float kPeakSlack = 4;

// What warps pass each other about 8 heads. Each [kWarp] is an 8 x 8 matrix as mma lays it out.
union Exchange {
  float2 quarters[kSlices][kTileRows / 8][kWarp];
  struct {
    uint32_t weights[kTileRows / 8][kWarp];
    float factors[8];  // by which to multiply each head's sums
  } weighed;
};

// Shared memory holds two tiles and then the exchanges. At the start q lies behind the first tile,
// and at the end the output passes through both.
template <int kHeads>
struct BlockShape {
  static constexpr int kWarpHeads = std::min(kHeads, 32);
  static constexpr int kThreads = kHeads / kWarpHeads * kSlices * kWarp;
  static constexpr int kSharedBytes =
      std::max(2 * kTileRows * sizeof(SharedRow) + kHeads / 8 * sizeof(Exchange),
               (kTileRows + kHeads) * sizeof(SharedRow));
  static_assert(kSharedBytes <= 99 << 10, "the most that sm_86, sm_89 and sm_120 give a block");
};

// Turns a tile's logits into weights. Four lanes share a head, and each has its own part of the
// total.
template <int kDtype>
PK_DEVICE void weigh(Softmax& softmax, Exchange& exchange, uint32_t visible, float scale) {
  const int lane = lane_index();
  visible >>= lane % 4 * 2;
  float logits[kTileRows / 8][2], top = -INFINITY;
#pragma unroll
  for (int n = 0; n < kTileRows / 8; ++n) {
    float2 sum = exchange.quarters[0][n][lane];
#pragma unroll
    for (int slice = 1; slice < kSlices; ++slice) {
      const float2 quarter = exchange.quarters[slice][n][lane];
      sum = {sum.x + quarter.x, sum.y + quarter.y};
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // Fused into the subtraction below, a huge logit would differ from its own rounded peak.
      logits[n][i] = visible >> (8 * n + i) & 1 ? __fmul_rn(i ? sum.y : sum.x, scale) : -INFINITY;
      top = fmaxf(top, logits[n][i]);
    }
  }
  top = max_lanes(top, 1, 4);
  const float peak = top - softmax.peak > kPeakSlack ? top : softmax.peak;
  const float fade = fast_exp(softmax.peak - peak);
  softmax = {peak, softmax.total * fade};
  __syncwarp();
  if (lane % 4 == 0) exchange.weighed.factors[lane / 4] = fade;
#pragma unroll
  for (int n = 0; n < kTileRows / 8; ++n) {
    const uint32_t pair =
        pack(kDtype, fast_exp(logits[n][0] - peak), fast_exp(logits[n][1] - peak));
    exchange.weighed.weights[n][lane] = pair;
    // As rounded, so that the error of a dominant weight cancels.
    softmax.total += unpack(kDtype, pair, 0) + unpack(kDtype, pair, 1);
  }
}

// A warp's heads and columns of q and of the sums, in stacks of 16 heads.
template <int kDtype, int kHeads>
class Slice {
 public:
  PK_DEVICE void load_q(const SharedRow* q) {
#pragma unroll
    for (int i = 0; i < kStacks * kSteps; ++i) {
      const int m = i / kSteps, step = i % kSteps;
      load_matrices(q_[m][step], down_first(q, first_head() + 16 * m, first_column() + 16 * step));
    }
  }

  PK_DEVICE void score(Exchange* exchanges, const SharedRow* tile) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float logits[kStacks][2][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint32_t rows[4];
        load_matrices(rows, across_first(tile, 16 * half, first_column() + 16 * step));
#pragma unroll
        for (int m = 0; m < kStacks; ++m) multiply<kDtype>(logits[m], q_[m][step], rows);
      }
#pragma unroll
      for (int i = 0; i < kOctets * 2; ++i) {
        const int octet = i / 2, n = i % 2;
        const float* pair = &logits[octet / 2][n][octet % 2 * 2];
        own(exchanges)[octet].quarters[slice()][2 * half + n][lane_index()] = {pair[0], pair[1]};
      }
    }
  }

  PK_DEVICE void rescale(Exchange* exchanges) {
    float factors[kOctets];
    bool changes = false;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      factors[octet] = own(exchanges)[octet].weighed.factors[lane_index() / 4];
      changes |= factors[octet] != 1;
    }
    if (!__ballot_sync(kAllLanes, changes)) return;
    each_pair([&](float* pair, int octet, int) {
      pair[0] *= factors[octet];
      pair[1] *= factors[octet];
    });
  }

  PK_DEVICE void accumulate(Exchange* exchanges, const SharedRow* tile) {
    const int lane = lane_index();
    // Unrolled, this lets the compiler move the sums between registers, and it has none to spare.
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      uint32_t weights[kStacks][4], rows[4];
#pragma unroll
      for (int m = 0; m < kStacks; ++m) {
        const auto& weighed = own(exchanges)[2 * m + lane / 8 % 2].weighed;
        load_matrices(weights[m], &weighed.weights[2 * half + lane / 16][lane % 8 * 4]);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        load_matrices_transposed(rows, down_first(tile, 16 * half, first_column() + 16 * step));
#pragma unroll
        for (int m = 0; m < kStacks; ++m) multiply<kDtype>(&sums_[m][2 * step], weights[m], rows);
      }
    }
  }

  // Rounds the sums, and passes them through the warp's own part of `rows` to store 16 bytes a
  // lane.
  PK_DEVICE void store_rounded(uint16_t* to, int64_t stride, int heads, int size, SharedRow* rows) {
    each_pair([&](const float* pair, int octet, int column) {
      *reinterpret_cast<uint32_t*>(&rows[head_in(octet)][column]) = pack(kDtype, pair[0], pair[1]);
    });
    __syncwarp();
    constexpr int kRowLanes = kSliceColumns / kVectorElements;
    const int column = first_column() + lane_index() % kRowLanes * kVectorElements;
#pragma unroll 4
    for (int h = 0; h < kHeads; h += kWarp / kRowLanes) {
      const int head = first_head() + h + lane_index() / kRowLanes;
      const Vector v = *reinterpret_cast<const Vector*>(&rows[head][column]);
      store_words(to + head * stride + column, v, head < heads && column < size);
    }
  }

  // Four lanes fill a sector.
  PK_DEVICE void store_fp32(float* to, int64_t stride, int heads, int size) {
    each_pair([&](const float* pair, int octet, int column) {
      const Words<2> words = {__float_as_uint(pair[0]), __float_as_uint(pair[1])};
      store_words(to + head_in(octet) * stride + column, words,
                  head_in(octet) < heads && column < size);
    });
  }

 private:
  static constexpr int kStacks = kHeads / 16, kOctets = kHeads / 8, kSteps = kSliceColumns / 16;

  static PK_DEVICE int slice() { return threadIdx.x / kWarp % kSlices; }
  static PK_DEVICE int first_column() { return slice() * kSliceColumns; }
  static PK_DEVICE int first_head() { return threadIdx.x / (kWarp * kSlices) * kHeads; }
  static PK_DEVICE int head_in(int octet) { return first_head() + 8 * octet + lane_index() / 4; }
  static PK_DEVICE Exchange* own(Exchange* exchanges) { return exchanges + first_head() / 8; }

  // Visits this lane's sums, two neighbouring columns of one head at a time.
  template <class Visit>
  PK_DEVICE void each_pair(Visit visit) {
#pragma unroll
    for (int i = 0; i < kOctets * 2 * kSteps; ++i) {
      const int octet = i / (2 * kSteps), n = i % (2 * kSteps);
      visit(&sums_[octet / 2][n][octet % 2 * 2], octet,
            first_column() + 8 * n + lane_index() % 4 * 2);
    }
  }

  uint32_t q_[kStacks][kSteps][4];
  float sums_[kStacks][2 * kSteps][4] = {};
};

template <int kDtype, int kHeads, bool kMaySplit = false>
PK_DEVICE void attend(const Params& p) {
  using Shape = BlockShape<kHeads>;
  extern __shared__ Vector shared[];
  auto* const rows = reinterpret_cast<SharedRow*>(shared);
  auto* const exchanges = reinterpret_cast<Exchange*>(rows + 2 * kTileRows);
  const pk_sparse_attention_args& a = p.a;

  // Blocks that gather the same rows are neighbours, so they find them in L2.
  const uint32_t parts = kMaySplit ? p.parts : 1;
  const uint32_t query = blockIdx.x / p.head_blocks / parts;
  const uint32_t part = blockIdx.x / p.head_blocks % parts;
  const int64_t first_head = int64_t{blockIdx.x % p.head_blocks} * kHeads;
  const int heads = min(int64_t{kHeads}, a.q.shape[1] - first_head), size = a.q.shape[2];
  const int warp = threadIdx.x / kWarp;
  const bool weighs = Shape::kThreads / kWarp == kHeads / 8 || warp < kHeads / 8;

#pragma unroll 1
  for (int h = threadIdx.x / kCopyLanes; h < kHeads; h += Shape::kThreads / kCopyLanes) {
    copy_row(rows[kTileRows + h], head_data(a.q, query, first_head + h), h < heads ? size : 0);
  }
  commit_copies();
  Gatherer<Shape::kThreads> gatherer(a, query, part, parts);
  uint32_t next_visible = gatherer.copy_next(rows);
  wait_for_copies<1>();
  __syncthreads();
  Slice<kDtype, Shape::kWarpHeads> slice;
  slice.load_q(rows + kTileRows);

  Softmax softmax;
#pragma unroll 1
  for (int first_row = 0; gatherer.had_tile(); first_row ^= kTileRows) {
    wait_for_copies<0>();
    __syncthreads();
    const uint32_t visible = next_visible;
    next_visible = gatherer.copy_next(rows + (first_row ^ kTileRows));
    if (!visible) continue;
    slice.score(exchanges, rows + first_row);
    __syncthreads();
    if (weighs) weigh<kDtype>(softmax, exchanges[warp], visible, p.scale);
    __syncthreads();
    slice.rescale(exchanges);
    slice.accumulate(exchanges, rows + first_row);
  }

  softmax.total = sum_lanes(softmax.total, 1, 4);
  const int head = 8 * warp + lane_index() / 4;
  const bool leads = weighs && lane_index() % 4 == 0;
  if (parts > 1) {
    const int64_t at = (query * a.q.shape[1] + first_head) * parts + part;
    if (leads && head < heads) p.part_softmax[at + head * parts] = softmax;
    return slice.store_fp32(p.part_sums + at * size, parts * size, heads, size);
  }
  const float factor = head < heads ? softmax.output_factor(a.sinks, first_head + head) : 0;
  __syncthreads();
  if (leads) exchanges[warp].weighed.factors[head % 8] = factor;
  __syncthreads();
  slice.rescale(exchanges);
  slice.store_rounded(head_data(a.out, query, first_head), a.out.stride[1], heads, size, rows);
}

template <int kDtype>
__global__ void __launch_bounds__(BlockShape<16>::kThreads, 3)
    attend16(const __grid_constant__ Params p) {
  attend<kDtype, 16, true>(p);
}

template <int kDtype>
__global__ void __launch_bounds__(BlockShape<32>::kThreads, 2)
    attend32(const __grid_constant__ Params p) {
  attend<kDtype, 32>(p);
}

template <int kDtype>
__global__ void __launch_bounds__(BlockShape<64>::kThreads, 1)
    attend64(const __grid_constant__ Params p) {
  attend<kDtype, 64>(p);
}

}  // namespace pk::cuda::sparse
