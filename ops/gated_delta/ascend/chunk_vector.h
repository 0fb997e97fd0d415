// MegaChunkGdn's vector side: the gates, the small matrices that follow from them, and the states'
// way in and out.
//
// chunk_cube.h gives the algorithm. Each of a block's two vector cores takes half the rows of every
// matrix. With l2norm, the lengths of q and k become part of the fp32 factors.
#pragma once

#include "../../runtime/ascend/slots.h"
#include "gates.h"
#include "schedule.h"
#include "vector_io.h"

namespace pk::ascend {

constexpr int kOwnRows = kChunk / kVectorsPerBlock;
constexpr int kOwnSquare = kOwnRows * kChunk;
constexpr int kOwnBands = kBands / kVectorsPerBlock;
// This core's fractals on a square's diagonal, one above the other.
constexpr int kOwnDiagonal = kOwnBands * kFractal;
constexpr int kOwnStateRows = kHeadSize / kVectorsPerBlock;
constexpr int kOwnState = kOwnStateRows * kHeadSize;
static_assert(kOwnRows == kPanelRows);

// What follows from one chunk's gates and queries. All but D have one value for each token.
struct ChunkFactors {
  UbArena arena;
  Ub<float> gate_sums = arena.take<float>(kChunk);
  Ub<float> beta = arena.take<float>(kChunk);
  Ub<float> q_scales = arena.take<float>(kChunk);
  Ub<float> from_start = arena.take<float>(kChunk);
  Ub<float> decay = arena.take<float>(kOwnSquare);
};
constexpr int kFactorElements = ChunkFactors{{0}}.arena.used / sizeof(float);

struct ChunkBuffers {
  UbArena arena{};
  Ub<float> state = arena.take<float>(kOwnState);
  // Masks of ones and zeros. `lower` is a whole square with its diagonal.
  Ub<float> lower = arena.take<float>(kSquare);
  Ub<float> identity = arena.take<float>(kOwnDiagonal);
  Ub<float> within_pairs = arena.take<float>(kOwnDiagonal);
  Ub<float> couplings = arena.take<float>(kMerges * kOwnDiagonal);
  // Where a fractal's elements lie in a square.
  Ub<int32_t> fractal_places = arena.take<int32_t>(kFractal);
  Ub<float> window = arena.take<float>(kWindow * kFactorElements);
  // One value for each token.
  Ub<float> k_scales = arena.take<float>(kChunk);
  Ub<float> factors = arena.take<float>(kChunk);
  Ub<float> remaining = arena.take<float>(kChunk);

  Ub<float> kk = arena.take<float>(kOwnSquare);
  Ub<float> qk = arena.take<float>(kOwnSquare);
  Ub<Bits> q = arena.take<Bits>(kTile);
  Ub<Bits> outbox = arena.take<Bits>(2 * kTile);
  // Together, these two are StridedIo's scratch.
  Ub<float> panel = arena.take<float>(kTile);
  Ub<float> scratch = arena.take<float>(kTile);
};
static_assert(ChunkBuffers{}.arena.used <= kUbBytes);

template <class T>
class ChunkVector {
 public:
  AICORE explicit ChunkVector(const DeltaPlan& plan)
      : plan_(plan),
        a_(plan.args),
        exchange_(exchange_of(plan, get_block_idx())),
        half_(static_cast<int>(get_subblockid())),
        first_row_(half_ * kOwnRows),
        io_(ub_.panel, 2 * kTile),
        outbox_(ub_.outbox, kTile),
        gates_(a_, ub_.scratch) {}

  AICORE void run() {
    set_ffts_base_addr(plan_.ffts);
    const VectorCore core = start_vector_core(plan_.blocks);
    if (plan_.checks_slots) check_slots(a_, a_.states, a_.state_indices, a_.q);
    build_masks();
    send_constants();
    Schedule schedule(plan_, get_block_idx());
    if (schedule.batons() > 0 && !runs_relays()) schedule.keep_scans_whole();
    while (schedule.next(leg_)) {
      if (state_slot(a_, leg_.scan.n) == kPadding) {
        zero_output(a_, outbox_, leg_.scan, half_, kVectorsPerBlock);
      } else if (leg_.scan.sequence.length > 0) {
        run_leg();
      } else if (a_.final_state.dtype != PK_ABSENT) {
        load_state();
        io_.store(own_final_rows(), ub_.state, kOwnStateRows, kHeadSize);
      }
    }
    zero_unused_rows(a_, outbox_, core);
    outbox_.close();
    pipe_barrier(PIPE_ALL);
  }

 private:
  AICORE bool runs_relays() const {
    await_peer(kRollCalled);
    return read_counter(exchange_.runs_relays);
  }

  AICORE void run_leg() {
    gates_.select_head(io_, leg_.scan.head);
    for (int64_t first = leg_.chunks().first; first < leg_.chunks().end; first += kWindow) {
      const Chunks window = leg_.window(first);
      // This much needs nothing from the cube, which is still at the last window.
      for (int64_t index = first; index < window.end; ++index) find_factors(index);
      for (int64_t index = first; index < window.end; ++index) send_operands(index);
      if (first == 0 && has_initial_state(a_, leg_.scan.n)) send_initial_state();
    }
    if (leg_.ends_scan()) store_final_state();
  }

  // Rounds this core's `count` elements of a matrix to T, and stores them.
  AICORE void send(Gm matrix, Ub<float> own, int count) {
    convert(outbox_.acquire().template as<T>(), own, count);
    outbox_.send(matrix + half_ * count, count);
  }

  // The same as two matrices, one after the other: the high parts, and the low parts. Overwrites
  // `own`.
  AICORE void send_split(Gm matrix, Ub<float> own, int count) {
    for (int done = 0; done < count; done += kTile) {
      const int part = least(count - done, kTile);
      const Gm first = matrix + (half_ * count + done);
      const Ub<T> high = outbox_.acquire().template as<T>();
      convert(high, own + done, part);
      convert(ub_.scratch, high, part);
      outbox_.send(first, part);
      subtract(own + done, own + done, ub_.scratch, part);
      convert(outbox_.acquire().template as<T>(), own + done, part);
      outbox_.send(first + kVectorsPerBlock * count, part);
    }
  }

  // Sets [first, end) of a row of zeros to one.
  AICORE static void mark(Ub<float> row, int first, int end) {
    fill(row, 1.0f, end);
    if (first > 0) fill(row, 0.0f, first);
  }

  AICORE void build_masks() const {
    fill(ub_.lower, 0.0f, kSquare);
    for (int row = 0; row < kChunk; ++row) mark(ub_.lower + row * kChunk, 0, row + 1);
    fill(ub_.identity, 0.0f, kOwnDiagonal);
    fill(ub_.within_pairs, 0.0f, kOwnDiagonal);
    fill(ub_.couplings, 0.0f, kMerges * kOwnDiagonal);
    for (int own = 0; own < kOwnRows; ++own) {
      const int row = own % kFractalSide, at = own * kFractalSide;
      mark(ub_.identity + at, row, row + 1);
      if (row % 2) mark(ub_.within_pairs + at, row - 1, row);
      // The second block of each pair is coupled to the columns of the first.
      for (int merge = 0, size = 2; merge < kMerges; ++merge, size *= 2) {
        const int start = row / size * size;
        if (row & size) mark(ub_.couplings + (merge * kOwnDiagonal + at), start - size, start);
      }
    }
    fill_indices(ub_.fractal_places, kFractalSide, kChunk, 1, kFractal);
  }

  AICORE void send_constants() {
    fill(ub_.panel, 0.0f, kTile);
    send(exchange_.zeros, ub_.panel, kTile);
    multiply(ub_.panel, ub_.identity, half_ == 0 ? 1.0f : -1.0f, kFractal);
    send(exchange_.identities, ub_.panel, kFractal);
    signal_peer<PIPE_MTE3>(kConstantsReady);
  }

  AICORE Strided own_final_rows() const {
    return final_rows(plan_, leg_.scan, half_ * kOwnStateRows);
  }

  AICORE void load_state() const {
    load_initial_state(plan_, io_, leg_.scan, ub_.state, half_ * kOwnStateRows, kOwnStateRows);
  }

  AICORE void send_initial_state() {
    load_state();
    send_split(exchange_.initial_state, ub_.state, kOwnState);
    signal_peer<PIPE_MTE3>(kInitialStateReady);
  }

  AICORE void store_final_state() const {
    if (!vectors_store_state(plan_, leg_.scan)) return;
    await_peer(kFinalStateReady);
    if (may_overflow(a_) && overflowed(a_, io_, leg_.scan, ub_.state)) return;
    io_.load(ub_.state, {exchange_.final_state + half_ * kOwnState, 1, 0}, 1, kOwnState);
    io_.store(own_final_rows(), ub_.state, kOwnStateRows, kHeadSize);
  }

  AICORE void select_chunk(int64_t index) {
    chunk_ = {{(ub_.window + static_cast<int>(index % kWindow) * kFactorElements).address}};
  }

  AICORE void find_factors(int64_t index) {
    select_chunk(index);
    load_gates(index * kChunk);
    sum_gates();
    find_query_scales(index * kChunk);
    find_decay();
  }

  AICORE void send_operands(int64_t index) {
    select_chunk(index);
    const ChunkExchange exchange = exchange_.chunk(index);
    order<PIPE_V, PIPE_MTE2>();
    await_peer(kGramsReady);
    transfer<Direction::kLoad>(ub_.kk, exchange.kk + half_ * kOwnSquare, kOwnSquare);
    transfer<Direction::kLoad>(ub_.qk, exchange.qk + half_ * kOwnSquare, kOwnSquare);
    find_key_scales(exchange);
    send_diagonals(exchange);
    order<PIPE_MTE2, PIPE_V>();
    send_attention(exchange);
    send_solve_inputs(exchange.fractals);
    signal_peer<PIPE_MTE3>(kOperandsReady);
  }

  // Past the sequence, both are zero.
  AICORE void load_gates(int64_t token) const {
    const int rows = leg_.scan.chunk_rows(token);
    fill(chunk_.gate_sums, 0.0f, kChunk);
    fill(chunk_.beta, 0.0f, kChunk);
    io_.load(chunk_.gate_sums, {leg_.scan.at(a_, a_.g, token), a_.g.stride[1], 0}, 1, rows);
    io_.load(chunk_.beta, {leg_.scan.at(a_, a_.beta, token), a_.beta.stride[1], 0}, 1, rows);
    gates_.apply(chunk_.gate_sums, chunk_.beta, rows);
  }

  AICORE void sum_gates() const {
    // exp() of this is zero in fp32. Lower gates would only cost the later sums their precision.
    constexpr float kForgetsAll = -104.0f;
    at_least(chunk_.gate_sums, chunk_.gate_sums, kForgetsAll, kChunk);
    scale_columns<kChunk>(ub_.scratch, ub_.lower, chunk_.gate_sums, kChunk);
    sum_rows<kChunk>(chunk_.gate_sums, ub_.scratch, kChunk);
    exponential(chunk_.from_start, chunk_.gate_sums, kChunk);
  }

  // One over the lengths, for this core's rows.
  AICORE void find_query_scales(int64_t token) const {
    fill(chunk_.q_scales, 1.0f, kOwnRows);
    const int rows = least(leg_.scan.chunk_rows(token) - first_row_, kOwnRows);
    if (!a_.l2norm || rows <= 0) return;
    transfer_rows<Direction::kLoad, kHeadSize>(ub_.q, leg_.scan.at(a_, a_.q, token + first_row_),
                                               rows, a_.q.stride[1]);
    order<PIPE_MTE2, PIPE_V>();
    convert(ub_.panel, ub_.q.as<T>(), rows * kHeadSize);
    head_norms(ub_.factors, ub_.panel, ub_.scratch, rows);
    divide(chunk_.q_scales, chunk_.q_scales, ub_.factors, rows);
  }

  // D. Masking first keeps exp() from overflowing.
  AICORE void find_decay() const {
    const Ub<float> mask = ub_.lower + first_row_ * kChunk;
    scale_rows<kChunk>(chunk_.decay, mask, chunk_.gate_sums + first_row_, kOwnRows);
    scale_columns<kChunk>(ub_.scratch, mask, chunk_.gate_sums, kOwnRows);
    subtract(chunk_.decay, chunk_.decay, ub_.scratch, kOwnSquare);
    exponential(chunk_.decay, chunk_.decay, kOwnSquare);
    multiply(chunk_.decay, chunk_.decay, mask, kOwnSquare);
  }

  // For all rows, from the diagonal of kk. They also scale the columns of D.
  AICORE void find_key_scales(const ChunkExchange& exchange) const {
    fill(ub_.k_scales, 1.0f, kChunk);
    if (!a_.l2norm) return;
    io_.load(ub_.factors, {exchange.kk, kChunk + 1, 0}, 1, kChunk);
    norms_from_squares(ub_.factors, kChunk);
    divide(ub_.k_scales, ub_.k_scales, ub_.factors, kChunk);
    scale_columns<kChunk>(chunk_.decay, chunk_.decay, ub_.k_scales, kOwnRows);
  }

  // Each row of the diagonal matrix is its `decay` times its `scale`.
  AICORE void send_diagonal(Gm matrix, Ub<float> decay, Ub<float> scales) {
    multiply(ub_.factors, decay, scales, kOwnRows);
    scale_rows<kFractalSide>(ub_.panel, ub_.identity, ub_.factors, kOwnRows);
    send_split(matrix, ub_.panel, kOwnDiagonal);
  }

  // Returns the part of `scales` that is left to apply.
  AICORE Ub<float> send_prescales(Gm matrix, Ub<float> scales) {
    if (!prescales(a_)) return scales;
    convert(ub_.scratch.as<T>(), scales, kOwnRows);
    convert(ub_.factors, ub_.scratch.as<T>(), kOwnRows);
    divide(ub_.remaining, scales, ub_.factors, kOwnRows);
    scale_rows<kFractalSide>(ub_.panel, ub_.identity, ub_.factors, kOwnRows);
    send(matrix, ub_.panel, kOwnDiagonal);
    return ub_.remaining;
  }

  AICORE void send_diagonals(const ChunkExchange& exchange) {
    const Ub<float> from_start = chunk_.from_start + first_row_;
    const Ub<float> q_scales =
        send_prescales(exchange.fractals + kQueryPrescales * kFractal, chunk_.q_scales);
    multiply(ub_.factors, from_start, plan_.scale, kOwnRows);
    send_diagonal(exchange.fractals + kQueriesFromStart * kFractal, ub_.factors, q_scales);

    const Ub<float> k_scales =
        send_prescales(exchange.fractals + kKeyPrescales * kFractal, ub_.k_scales + first_row_);
    multiply(ub_.factors, from_start, -1.0f, kOwnRows);
    send_diagonal(exchange.fractals + kKeysFromStart * kFractal, ub_.factors, k_scales);

    fill(ub_.factors, read_scalar(chunk_.gate_sums, kChunk - 1), kOwnRows);
    subtract(ub_.factors, ub_.factors, chunk_.gate_sums + first_row_, kOwnRows);
    exponential(ub_.factors, ub_.factors, kOwnRows);
    send_diagonal(exchange.fractals + kKeysToEnd * kFractal, ub_.factors, k_scales);

    constexpr int kOwn = kFractal / kVectorsPerBlock;
    multiply(ub_.panel, ub_.identity + half_ * kOwn, read_scalar(chunk_.from_start, kChunk - 1),
             kOwn);
    send_split(exchange.decay, ub_.panel, kOwn);
  }

  AICORE void send_attention(const ChunkExchange& exchange) {
    multiply(ub_.qk, ub_.qk, chunk_.decay, kOwnSquare);
    multiply(ub_.factors, chunk_.q_scales, plan_.scale, kOwnRows);
    scale_rows<kChunk>(ub_.qk, ub_.qk, ub_.factors, kOwnRows);
    send(exchange.attention, ub_.qk, kOwnSquare);
  }

  AICORE void send_solve_inputs(Gm fractals) {
    const Ub<float> n = ub_.kk, diagonal = ub_.panel, masked = ub_.scratch;
    multiply(n, n, chunk_.decay, kOwnSquare);
    multiply(ub_.factors, ub_.k_scales + first_row_, -1.0f, kOwnRows);
    scale_rows<kChunk>(n, n, ub_.factors, kOwnRows);
    send_below_diagonal(fractals, n);

    for (int own = 0; own < kOwnBands; ++own) {
      add(diagonal.as<int32_t>() + own * kFractal, ub_.fractal_places,
          first_row_ + own * kFractalSide * (kChunk + 1), kFractal);
    }
    gather<kOwnSquare>(diagonal, n, diagonal.as<int32_t>(), kOwnDiagonal);
    for (int merge = 0; merge < kMerges; ++merge) {
      multiply(masked, diagonal, ub_.couplings + merge * kOwnDiagonal, kOwnDiagonal);
      send(fractals + (kCouplings + merge * kBands) * kFractal, masked, kOwnDiagonal);
    }

    // Within a pair of rows, X is beta + beta N beta.
    const Ub<float> beta = chunk_.beta + first_row_;
    multiply(masked, diagonal, ub_.within_pairs, kOwnDiagonal);
    for (int own = 0; own < kOwnBands; ++own) {
      const Ub<float> fractal = masked + own * kFractal;
      scale_columns<kFractalSide>(fractal, fractal, beta + own * kFractalSide, kFractalSide);
    }
    add(masked, masked, ub_.identity, kOwnDiagonal);
    scale_rows<kFractalSide>(masked, masked, beta, kOwnRows);
    send(fractals + kPairsInverse * kFractal, masked, kOwnDiagonal);
  }

  AICORE void send_below_diagonal(Gm fractals, Ub<float> n) {
    const Ub<Bits> rounded = outbox_.acquire();
    convert(rounded.as<T>(), n, kOwnSquare);
    outbox_.begin_stores();
    for (int own = 0; own < kOwnBands; ++own) {
      const int row = half_ * kOwnBands + own;
      for (int column = 0; column < row; ++column) {
        transfer_rows<Direction::kStore, kChunk, kFractalSide>(
            rounded + (own * kChunk + column) * kFractalSide,
            fractals + below_diagonal(row, column) * kFractal, kFractalSide, kFractalSide);
      }
    }
    outbox_.end_stores();
  }

  const DeltaPlan& plan_;
  const pk_gated_delta_args& a_;
  const Exchange exchange_;
  const ChunkBuffers ub_{};
  const int half_;
  const int first_row_;
  const StridedIo io_;
  Outbox outbox_;
  RawGates gates_;
  Leg leg_{};
  ChunkFactors chunk_{{0}};
};

}  // namespace pk::ascend
