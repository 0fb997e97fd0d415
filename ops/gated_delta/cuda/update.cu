// The gated delta rule token by token, in place, for decode and verification.
//
// The time goes into moving the state, so it is read once and stays in registers. A warp takes all
// rows of 16 columns, and a lane four groups of 4 rows by 4 columns. Those 4 x 4 pieces are vectors
// whichever of K and V is innermost. Eight lanes share each column's sums.
#include "common.cuh"

namespace pk::cuda::delta {

constexpr int kPiece = 4;
constexpr int kRowLanes = 8, kColumnLanes = kWarp / kRowLanes;
constexpr int kRowGroups = kKeySize / (kRowLanes * kPiece);
// Small blocks spread a batch of one over many multiprocessors.
constexpr int kUpdateWarps = 2;
// Eight warps keep 64 KiB of fp32 state in flight on each.
constexpr int kResidentUpdateBlocks = 4;

static_assert(kColumnLanes * kPiece == kWarpColumns);

struct UpdateParams {
  pk_gated_delta_args a;
  float scale;
  Tiling sequences;
  uint32_t checked_slots;
};

// A lane's pieces of the state. Neighbouring lanes, and `values`, follow the innermost axis.
template <bool kVFirst>
struct LaneState {
  float values[kRowGroups * kPiece][kPiece];

  static PK_DEVICE int first_row(int group) {
    const int lane = kVFirst ? lane_index() % kRowLanes : lane_index() / kColumnLanes;
    return (group * kRowLanes + lane) * kPiece;
  }

  static PK_DEVICE int first_column() {
    return (kVFirst ? lane_index() / kRowLanes : lane_index() % kColumnLanes) * kPiece;
  }

  static PK_DEVICE float sum_rows(float value) {
    return kVFirst ? sum_lanes(value, 1, kRowLanes) : sum_lanes(value, kColumnLanes, kWarp);
  }

  static PK_DEVICE auto in(const pk_tensor& pool, int64_t slot, int head, int column) {
    const int64_t down = pool.stride[2], across = pool.stride[3];
    const int64_t first =
        slot * pool.stride[0] + head * pool.stride[1] + first_row(0) * down + column * across;
    const int rows = column < pool.shape[3] ? pool.shape[2] : 0;
    const auto start = [=](int run) {
      const int64_t group = first + run / kPiece * kRowLanes * kPiece * down;
      return group + run % kPiece * (kVFirst ? across : down);
    };
    return runs(pool, kVFirst ? down : across, start,
                [=](int run) { return first_row(run / kPiece) < rows; });
  }

  PK_DEVICE float& at(int row, int column) {
    return kVFirst ? values[row / kPiece * kPiece + column][row % kPiece] : values[row][column];
  }

  // One column of x^T S.
  PK_DEVICE float project(const float (&x)[kRowGroups * kPiece], int column) {
    float sum = 0;
#pragma unroll
    for (int row = 0; row < kRowGroups * kPiece; ++row) sum = fmaf(x[row], at(row, column), sum);
    return sum_rows(sum);
  }

  static PK_DEVICE float inverse_length(const float (&x)[kRowGroups * kPiece]) {
    float sum = 0;
#pragma unroll
    for (const float value : x) sum = fmaf(value, value, sum);
    return inverse_norm(sum_rows(sum));
  }
};

using Piece = Words<kPiece / 2>;

PK_DEVICE Piece load_piece(const uint16_t* row, int first, int64_t size) {
  return first < size ? *reinterpret_cast<const Piece*>(row + first) : Piece{};
}

template <int kPieces>
PK_DEVICE void unpack_pieces(float (&values)[kPieces * kPiece], int dtype,
                             const Piece (&pieces)[kPieces]) {
#pragma unroll
  for (int i = 0; i < kPieces * kPiece; ++i) {
    values[i] = unpack(dtype, pieces[i / kPiece].word[i % kPiece / 2], i % 2);
  }
}

// Advances the state by the first token of `rest`, and stores that token's output.
template <bool kVFirst>
PK_DEVICE void step(LaneState<kVFirst>& state, const UpdateParams& p, const Tile& rest, int head,
                    int column) {
  const pk_gated_delta_args& a = p.a;
  const int key_head = key_head_of(a, head), dtype = a.q.dtype;
  Piece q_bits[kRowGroups], k_bits[kRowGroups];
#pragma unroll
  for (int group = 0; group < kRowGroups; ++group) {
    q_bits[group] =
        load_piece(head_data(a.q, rest, key_head), state.first_row(group), a.q.shape[3]);
    k_bits[group] =
        load_piece(head_data(a.k, rest, key_head), state.first_row(group), a.k.shape[3]);
  }
  const Piece v_bits[1] = {load_piece(head_data(a.v, rest, head), column, a.v.shape[3])};
  const auto [g, beta] = load_gates(a, rest, 0, head);

  float q[kRowGroups * kPiece], k[kRowGroups * kPiece], v[kPiece], out[kPiece];
  unpack_pieces(q, dtype, q_bits);
  unpack_pieces(k, dtype, k_bits);
  unpack_pieces(v, dtype, v_bits);
  const float decay = fast_exp(g);
  const float key_norm = a.l2norm ? state.inverse_length(k) : 1.0f;
  const float query_scale = p.scale * (a.l2norm ? state.inverse_length(q) : 1.0f);
#pragma unroll
  for (int c = 0; c < kPiece; ++c) {
    const float written = key_norm * beta * (v[c] - decay * key_norm * state.project(k, c));
#pragma unroll
    for (int row = 0; row < kRowGroups * kPiece; ++row) {
      state.at(row, c) = fmaf(k[row], written, decay * state.at(row, c));
    }
    out[c] = query_scale * state.project(q, c);
  }
  const Piece packed = {{pack(dtype, out[0], out[1]), pack(dtype, out[2], out[3])}};
  store_words(head_data(a.out, rest, head) + column, packed,
              state.first_row(0) == 0 && column < a.v.shape[3]);
}

template <bool kVFirst>
__global__ void __launch_bounds__(kUpdateWarps* kWarp, kResidentUpdateBlocks)
    update(const __grid_constant__ UpdateParams p) {
  const pk_gated_delta_args& a = p.a;
  const int64_t slot_columns = a.slot_per_token ? a.state_indices.shape[1] : 1;
  check_slots(a.state_indices, p.checked_slots, slot_columns, a.states.shape[0], a.pad_slot_id);
  const uint32_t heads = a.v.shape[2];
  const uint32_t slices = ceil_div(uint32_t(a.v.shape[3]), kUpdateWarps * kWarpColumns);
  const int head = blockIdx.x / slices % heads;
  const int warp_column = (blockIdx.x % slices * kUpdateWarps + threadIdx.x / kWarp) * kWarpColumns;
  Tile rest = p.sequences.find(blockIdx.x / (slices * heads));
  if (!rest.exists || rest.length == 0) return;

  const auto slot_at = [&](int64_t slot_column) {
    if (slot_column >= slot_columns) return kPadding;
    return pool_slot(a.state_indices, rest.sequence, slot_column, a.states.shape[0], a.pad_slot_id);
  };
  const int64_t start =
      rest.unused_rows
          ? kPadding
          : slot_at(rollback_column(a.num_accepted_tokens, rest.sequence, slot_columns - 1));
  if (start == kPadding) return clear_output(a.out, rest, head, warp_column);

  LaneState<kVFirst> state;
  const int column = warp_column + state.first_column();
  load(state.values, state.in(a.states, start, head, column));
  for (; rest.length > 0; ++rest.offset, --rest.length) {
    step(state, p, rest, head, column);
    const int64_t slot = a.slot_per_token   ? slot_at(rest.offset)
                         : rest.length == 1 ? start
                                            : kPadding;
    if (slot != kPadding) store(state.values, state.in(a.states, slot, head, column));
  }
}

void run_update(const pk_gated_delta_args& a, const pk_context& context) {
  const Device device(context);
  const UpdateParams p = {a, float(a.scale), Tiling(a.cu_seqlens, a.v, a.v.shape[1] + 1),
                          slots_to_check(context, a.state_indices, a.state_indices.shape[1])};
  const int64_t slices = ceil_div(a.v.shape[3], kUpdateWarps * kWarpColumns);
  device.launch(a.states.stride[2] == 1 ? update<true> : update<false>, p,
                p.sequences.count() * a.v.shape[2] * slices, kUpdateWarps * kWarp);
}

}  // namespace pk::cuda::delta

PK_ENTRY_POINTS(pk_gated_delta_update, pk_gated_delta_args,
                pk::PlainCall(pk::cuda::delta::run_update,
                              pk::cuda::delta::supported(args, pk::DeltaMode::kUpdate), context))
