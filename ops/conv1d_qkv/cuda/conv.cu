// Causal convolution, SiLU, Q/K normalisation and cache update in one pass.
//
// A warp takes a tile of tokens by 256 channels. Each lane owns 8 channels and slides down the
// tokens with the taps and the window in registers, loading a few rows ahead. A head is a group of
// neighbouring lanes, so its norm is a few shuffles.
//
// Only a sequence's first tile reads the cache, and that same lane then writes it, fetching the
// last tokens from x. So the update races with nothing.
//
// A second, slower kernel takes what the first cannot: fp32 input, odd sizes, unaligned rows.
#include "../../runtime/cuda/memory.cuh"
#include "../../runtime/cuda/slots.cuh"
#include "../validate.h"

namespace pk::cuda::conv {

constexpr int kTaps = 4;  // narrower kernels use the last taps
constexpr int kLaneChannels = kVectorBytes / 2;
constexpr int kStrip = kWarp * kLaneChannels;
// A block's warps take successive tiles of the same channels, so they share the taps through L1.
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
// 12 warps with 4 rows each keep 24 KiB of loads in flight on a multiprocessor.
constexpr int kResidentBlocks = 3;
constexpr int kRowsAhead = 4;
// Rereading 3 earlier rows and the taps adds 6% to a long tile's traffic, and 13% to a short one's.
// Short ones are for calls that would otherwise leave multiprocessors with under kBusyWarps warps.
constexpr int kLongTile = 32;
constexpr int kShortTile = 16;
constexpr int kBusyWarps = 8;

struct Params {
  pk_conv1d_qkv_args a;
  Tiling tiling;
  int64_t normed_channels;
  uint32_t strips;
  uint32_t tiles;
  uint32_t checked_slots;
};

// One warp's share of the call.
struct Work : Tile {
  uint32_t strip;
  bool padding;
  bool resumes;
  int64_t slot_offset;
  int kept;      // how many cache columns precede the sequence
  int rollback;  // the first of them
};

PK_DEVICE Work find_work(const Params& p) {
  const pk_conv1d_qkv_args& a = p.a;
  check_slots(a.cache_indices, p.checked_slots, 1, a.conv_states.shape[0], a.pad_slot_id);
  // The shuffle tells the compiler that lanes agree, so it keeps what follows in uniform registers.
  const uint32_t warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const uint32_t tile = blockIdx.x / p.strips * kWarps + warp;
  if (tile >= p.tiles) return {};
  Work work = {p.tiling.find(tile), blockIdx.x % p.strips};
  work.padding = work.unused_rows;
  if (work.padding || a.conv_states.dtype == PK_ABSENT) return work;

  const int64_t n = work.sequence, columns = a.conv_states.shape[2];
  const int64_t slot = pool_slot(a.cache_indices, n, 0, a.conv_states.shape[0], a.pad_slot_id);
  work.padding = slot == kPadding;
  work.resumes = resumes(a.has_initial_state, a.all_have_state, n);
  work.slot_offset = slot * a.conv_states.stride[0];
  work.kept = a.num_accepted_tokens.dtype == PK_ABSENT ? columns : a.weight.shape[1] - 1;
  work.rollback = rollback_column(a.num_accepted_tokens, n, columns - work.kept);
  return work;
}

PK_DEVICE int64_t x_offset(const pk_tensor& x, const Work& work, int64_t token, int64_t channel) {
  return row_offset(x, work.span.batch, work.span.first + token) + channel;
}

PK_DEVICE int64_t cache_offset(const pk_tensor& cache, const Work& work, int64_t column,
                               int64_t channel) {
  return work.slot_offset + channel * cache.stride[1] + column * cache.stride[2];
}

// Where the cache holds a token from before the sequence, so `token` is negative.
PK_DEVICE int64_t history_offset(const pk_tensor& cache, const Work& work, int64_t token,
                                 int64_t channel) {
  return cache_offset(cache, work, work.rollback + work.kept + token, channel);
}

struct OutputColumn {
  int64_t offset;  // of the tile's first token
  int64_t stride;
};

PK_DEVICE OutputColumn output_column(const pk_conv1d_qkv_args& a, const Work& work,
                                     int64_t channel) {
  const int64_t v_start = a.q_dim + a.k_dim;
  const int64_t start = channel < a.q_dim ? 0 : channel < v_start ? a.q_dim : v_start;
  const int64_t end = channel < a.q_dim ? a.q_dim : channel < v_start ? v_start : a.x.shape[2];
  const int64_t rows = a.x.shape[0] * a.x.shape[1];
  const int64_t row = work.span.batch * a.x.shape[1] + work.first_row();
  return {rows * start + row * (end - start) + channel - start, end - start};
}

// Columns are filled in rising order, each from a later column or from x, so in place is safe.
template <int kChannels>
PK_DEVICE void update_cache(const pk_conv1d_qkv_args& a, const Work& work, int64_t channel) {
  const pk_tensor& cache = a.conv_states;
  if (cache.dtype == PK_ABSENT || work.offset != 0) return;
  const bool verifying = a.num_accepted_tokens.dtype != PK_ABSENT;
  const int64_t first_token = (verifying ? 1 : work.span.length) - work.kept;
  const int columns = min(cache.shape[2], work.span.length - first_token);
#pragma unroll 1
  for (int column = 0; column < columns; ++column) {
    const int64_t token = first_token + column;
    uint32_t bits[1][kChannels] = {};
    if (token >= 0) {
      load_as(cache.dtype, bits, single_run(a.x, x_offset(a.x, work, token, channel)));
    } else if (work.resumes) {
      const int64_t from = history_offset(cache, work, token, channel);
      load_as(cache.dtype, bits, single_run(cache, from, cache.stride[1]));
    }
    store_bits(bits,
               single_run(cache, cache_offset(cache, work, column, channel), cache.stride[1]));
  }
}

// ---- The vector kernel ----

using Row = float[kLaneChannels];

struct Filter {
  Row taps[kTaps];
  Row bias[1];
  int first_tap;
};

PK_DEVICE Filter load_filter(const pk_conv1d_qkv_args& a, int64_t channel) {
  Filter filter = {};
  const pk_tensor& weight = a.weight;
  filter.first_tap = kTaps - weight.shape[1];
  if (filter.first_tap == 0 && weight.stride[0] == kTaps && weight.stride[1] == 1) {
    float dense[1][kLaneChannels * kTaps];
    load(dense, single_run(weight, channel * kTaps));
#pragma unroll
    for (int i = 0; i < kLaneChannels * kTaps; ++i) filter.taps[i % kTaps][i / kTaps] = dense[0][i];
  } else {
    const auto start = [&](int tap) {
      return channel * weight.stride[0] + (tap - filter.first_tap) * weight.stride[1];
    };
    const auto used = [&](int tap) { return tap >= filter.first_tap; };
    load(filter.taps, runs(weight, weight.stride[0], start, used));
  }
  if (a.bias.dtype != PK_ABSENT) {
    load(filter.bias, single_run(a.bias, channel * a.bias.stride[0], a.bias.stride[0]));
  }
  return filter;
}

// The kTaps - 1 rows before the tile, oldest first.
PK_DEVICE void load_window(Row (&window)[kTaps - 1], const pk_conv1d_qkv_args& a, const Work& work,
                           int64_t channel) {
  const bool cached = work.offset == 0;
  const pk_tensor& source = cached ? a.conv_states : a.x;
  const auto start = [&](int row) {
    const int64_t token = work.offset + row - (kTaps - 1);
    return cached ? history_offset(a.conv_states, work, token, channel)
                  : x_offset(a.x, work, token, channel);
  };
  const auto needed = [&](int row) {
    return (!cached || work.resumes) && row >= kTaps - a.weight.shape[1];
  };
  load(window, runs(source, cached ? a.conv_states.stride[1] : 1, start, needed));
}

template <int kDtype>
PK_DEVICE void slide(Row& out, Row (&window)[kTaps - 1], const Filter& filter, const Vector& row) {
#pragma unroll
  for (int c = 0; c < kLaneChannels; ++c) {
    const float newest = unpack(kDtype, row.word[c / 2], c % 2);
    out[c] = filter.bias[0][c];
#pragma unroll
    for (int tap = 0; tap < kTaps - 1; ++tap) {
      // A tap of zero would not do: it would carry an infinity further than the kernel is wide.
      if (tap >= filter.first_tap) out[c] = fmaf(filter.taps[tap][c], window[tap][c], out[c]);
      window[tap][c] = tap + 2 < kTaps ? window[tap + 1][c] : newest;
    }
    out[c] = fmaf(filter.taps[kTaps - 1][c], newest, out[c]);
  }
}

PK_DEVICE void normalise(Row& row, int head_lanes, bool applies) {
  float squares = 0;
#pragma unroll
  for (const float value : row) squares = fmaf(value, value, squares);
  squares = sum_lanes(squares, 1, head_lanes);
  const float factor = applies ? inverse_norm(squares) : 1.0f;
#pragma unroll
  for (float& value : row) value *= factor;
}

PK_DEVICE Vector pack_row(int dtype, const Row& row) {
  Vector v;
#pragma unroll
  for (int w = 0; w < 4; ++w) v.word[w] = pack(dtype, row[2 * w], row[2 * w + 1]);
  return v;
}

template <int kDtype>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    convolve(const __grid_constant__ Params p) {
  const pk_conv1d_qkv_args& a = p.a;
  const Work work = find_work(p);
  const int length = work.length;
  if (!work.exists || length == 0) return;
  const int64_t strip_start = int64_t(work.strip) * kStrip;
  const int64_t channel = strip_start + lane_index() * kLaneChannels;
  // Lanes past the last channel stay, for the shuffles.
  const bool inside = channel < a.x.shape[2];
  const OutputColumn column = output_column(a, work, channel);
  uint16_t* out = static_cast<uint16_t*>(a.out.data) + column.offset;
  if (work.padding) {
    for (int t = 0; inside && t < length; ++t) store_words(out + t * column.stride, Vector{});
    return;
  }

  const uint16_t* x = static_cast<uint16_t*>(a.x.data) + x_offset(a.x, work, work.offset, channel);
  const int readable = inside ? length : 0;
  Vector ahead[kRowsAhead] = {};
#pragma unroll
  for (int t = 0; t < kRowsAhead; ++t, x += a.x.stride[1]) {
    // These go through L1, where the cache update of a decode step finds them again.
    if (t < readable) ahead[t] = *reinterpret_cast<const Vector*>(x);
  }
  Filter filter = load_filter(a, inside ? channel : 0);
  Row window[kTaps - 1] = {};
  if (inside) load_window(window, a, work, channel);

  const bool strip_normed = strip_start < p.normed_channels, normed = channel < p.normed_channels;
  const int head_lanes = a.head_dim / kLaneChannels;
  for (int first = 0; first < length; first += kRowsAhead) {
#pragma unroll
    for (int i = 0; i < kRowsAhead; ++i, x += a.x.stride[1], out += column.stride) {
      Row row;
      slide<kDtype>(row, window, filter, ahead[i]);
      load_streaming(ahead[i], x, first + i + kRowsAhead < readable);
      if (a.flags & PK_CONV1D_SILU) {
#pragma unroll
        for (float& value : row) value = silu(value);
      }
      if (strip_normed) normalise(row, head_lanes, normed);
      store_words(out, pack_row(a.out.dtype, row), first + i < readable);
    }
  }
  if (inside) update_cache<kLaneChannels>(a, work, channel);
}

// ---- The general kernel: a strip is one normalised head, or kWarp other channels ----

PK_DEVICE float convolve_one(const pk_conv1d_qkv_args& a, const Work& work, int64_t token,
                             int64_t channel) {
  const int width = a.weight.shape[1];
  float sum = a.bias.dtype == PK_ABSENT ? 0 : load_one(a.bias, channel * a.bias.stride[0]);
#pragma unroll 1
  for (int tap = 0; tap < width; ++tap) {
    const int64_t source = token - (width - 1) + tap;
    float input = 0;
    if (source >= 0) {
      input = load_one(a.x, x_offset(a.x, work, source, channel));
    } else if (work.resumes) {
      input = load_one(a.conv_states, history_offset(a.conv_states, work, source, channel));
    }
    const int64_t at = channel * a.weight.stride[0] + tap * a.weight.stride[1];
    sum = fmaf(load_one(a.weight, at), input, sum);
  }
  return a.flags & PK_CONV1D_SILU ? silu(sum) : sum;
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    convolve_any(const __grid_constant__ Params p) {
  const pk_conv1d_qkv_args& a = p.a;
  const Work work = find_work(p);
  if (!work.exists || work.length == 0) return;
  const int64_t heads = p.normed_channels / a.head_dim;
  const bool normed = work.strip < heads;
  const int64_t start =
      normed ? work.strip * a.head_dim : p.normed_channels + (work.strip - heads) * kWarp;
  const int64_t first = start + lane_index();
  const int64_t end = min(start + (normed ? a.head_dim : kWarp), a.x.shape[2]);

  for (int t = 0; t < work.length; ++t) {
    float factor = 1;
    if (normed && !work.padding) {
      float squares = 0;
      for (int64_t channel = first; channel < end; channel += kWarp) {
        const float value = convolve_one(a, work, work.offset + t, channel);
        squares = fmaf(value, value, squares);
      }
      factor = inverse_norm(sum_lanes(squares, 1, kWarp));
    }
    for (int64_t channel = first; channel < end; channel += kWarp) {
      const OutputColumn column = output_column(a, work, channel);
      const float value = work.padding ? 0 : convolve_one(a, work, work.offset + t, channel);
      store_one(a.out, column.offset + t * column.stride, value * factor);
    }
  }
  if (work.padding) return;
  for (int64_t channel = first; channel < end; channel += kWarp) update_cache<1>(a, work, channel);
}

// ---- The host ----

bool fits_vector_kernel(const pk_conv1d_qkv_args& a, int64_t normed_channels) {
  const bool heads_are_lane_groups = kStrip % a.head_dim == 0 && a.head_dim >= kLaneChannels;
  return a.x.dtype != PK_FLOAT32 && a.out.dtype != PK_FLOAT32 && rows_aligned(a.x, 3) &&
         rows_aligned(a.out, 1) && (a.q_dim | a.k_dim | a.x.shape[2]) % kLaneChannels == 0 &&
         (normed_channels == 0 || heads_are_lane_groups);
}

void run(const pk_conv1d_qkv_args& a, const pk_context& context) {
  const Device device(context);
  const int64_t rows = a.x.shape[0] * a.x.shape[1], channels = a.x.shape[2];
  if (rows == 0 || channels == 0) return;
  const int64_t normed = a.flags & PK_CONV1D_L2NORM ? a.q_dim + a.k_dim : 0;
  const bool vector = fits_vector_kernel(a, normed);
  const int64_t strips = vector ? ceil_div(channels, kStrip)
                                : normed / a.head_dim + ceil_div(channels - normed, kWarp);

  const bool busy = rows / kLongTile * strips >= kBusyWarps * device.multiprocessors();
  const Tiling tiling(a.cu_seqlens, a.x, busy ? kLongTile : kShortTile);
  auto* kernel = !vector                    ? convolve_any
                 : a.x.dtype == PK_BFLOAT16 ? convolve<PK_BFLOAT16>
                                            : convolve<PK_FLOAT16>;
  const Params params = {a,
                         tiling,
                         normed,
                         uint32_t(strips),
                         uint32_t(tiling.count()),
                         slots_to_check(context, a.cache_indices, 1)};
  device.launch(kernel, params, ceil_div(tiling.count(), kWarps) * strips, kThreads);
}

}  // namespace pk::cuda::conv

PK_ENTRY_POINTS(pk_conv1d_qkv, pk_conv1d_qkv_args,
                pk::PlainCall(pk::cuda::conv::run, pk::validated(args), context))
