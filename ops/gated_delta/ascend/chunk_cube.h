// MegaChunkGdn's cube side. chunk_vector.h is the other side of the same launch, and schedule.h
// gives each block its legs.
//
// With G the running sum of g within a chunk, D[i, j] = exp(G[i] - G[j]) on and below the diagonal,
// and S the state before the chunk:
//
//   vector                                     cube
//                                              kk = K K^T,  qk = Q K^T
//   N = -kk * D below the diagonal
//   attention = scale * qk * D                 X = (I - beta N)^-1 beta         (the solve)
//   keys_from_start = -diag(exp(G))            W = X keys_from_start K          (the WY step)
//   keys_to_end = diag(exp(G[last] - G))       U = X V + W S
//   decay = exp(G[last])                       S' = decay S + (keys_to_end K)^T U
//   queries_from_start = scale * diag(exp(G))  out = queries_from_start Q S + attention U
//
// Whatever passes between the two goes through global memory, so they pass only a chunk's small
// matrices. The tokens and the state stay on the cube, which scales them by multiplying.
//
// Operands have the input's type and all sums are fp32. A factor that needs more precision is split
// into a high part and a low part, which holds what the high part's rounding lost. So is the state.
//
// Only U and S' depend on the chunk before. The cube therefore prepares a window of chunks, then
// advances each slice of the state through them, and writes their outputs last. Each
// flag also proves that its sender has read the last message in the same place.
#pragma once

#include "../../runtime/ascend/cube.h"
#include "../../runtime/ascend/roll_call.h"
#include "schedule.h"

namespace pk::ascend {

template <class T>
class ChunkCube {
 public:
  AICORE explicit ChunkCube(const DeltaPlan& plan)
      : plan_(plan), a_(plan.args), exchange_(exchange_of(plan, get_block_idx())) {}

  AICORE void run() {
    set_ffts_base_addr(plan_.ffts);
    start_cube_core();
    Schedule schedule(plan_, get_block_idx());
    if (schedule.batons() > 0 && !start_relays(schedule.batons())) schedule.keep_scans_whole();
    await_peer(kConstantsReady);
    on_.identities.load(exchange_.identities);
    // The solve leaves the fractals above the diagonal alone.
    for (int i = 0; i < kWindow; ++i) held(i).x.load(exchange_.zeros);
    while (schedule.next(leg_)) {
      if (state_slot(a_, leg_.scan.n) != kPadding) run_leg();
    }
    cube_.close();
    pipe_barrier(PIPE_ALL);
  }

 private:
  template <int Count>
  using Fractals = Matrix<T, Count * kFractalSide, kFractalSide>;
  using Square = Matrix<T, kChunk, kChunk>;
  using Tokens = Matrix<T, kChunk, kHeadSize>;
  using TokenColumns = Matrix<T, kHeadSize, kChunk>;
  using TokenSum = Accumulator<kChunk, kHeadSize>;
  // A slice of the state. With v_first, the same bytes hold its transpose instead.
  using State = Matrix<T, kHeadSize, kSliceColumns>;
  using StateSum = Accumulator<kHeadSize, kSliceColumns>;
  using VFirstState = Matrix<T, kSliceColumns, kHeadSize>;
  using VFirstStateSum = Accumulator<kSliceColumns, kHeadSize>;

  // One chunk of the window in L1. Results take the place of what is no longer needed.
  struct Held {
    MatrixArena l1;
    Tokens q = l1.take<Tokens>(), k = l1.take<Tokens>(), v = l1.take<Tokens>();
    Tokens w = l1.take<Tokens>();
    Square x = l1.take<Square>(), attention = l1.take<Square>();
    Fractals<2> decay = l1.take<Fractals<2>>();
    // The high part of the state before the chunk.
    State state[kSlices] = {l1.take<State>(), l1.take<State>()};

    Fractals<kFractals> fractals{state[0].address};
    Fractals<kBands> partial{state[0].address + Fractals<kFractals>::kBytes};
    Square scaled_x{w.address};
    TokenColumns scaled_q{q.address}, scaled_k{k.address};
    Tokens u{v.address};
  };
  static_assert(Fractals<kFractals + kBands>::kBytes <= kSlices * State::kBytes);
  static constexpr int kHeldBytes = Held{{0}}.l1.used;

  struct OnChip {
    MatrixArena l1{kWindow * kHeldBytes};
    State state_low = l1.take<State>();
    Fractals<2> identities = l1.take<Fractals<2>>();

    MatrixArena l0c{};
    StateSum state[kSlices] = {l0c.take<StateSum>(), l0c.take<StateSum>()};
    TokenSum sum = l0c.take<TokenSum>(), other_sum = l0c.take<TokenSum>();
  };
  static_assert(OnChip{}.l1.used <= kL1Bytes && OnChip{}.l0c.used <= kL0cBytes);

  AICORE static Held held(int64_t chunk) {
    return {{static_cast<int>(chunk % kWindow) * kHeldBytes}};
  }

  // Returns whether they may run, and tells the vector cores.
  AICORE bool start_relays(int batons) const {
    // The workspace holds whatever its last user left.
    for (int number = get_block_idx(); number < batons; number += plan_.blocks) {
      for (int slice = 0; slice < kSlices; ++slice)
        set_counter(baton_of(plan_, number).counter(slice), 0);
    }
    const RollCall roll(exchange_of(plan_, 0).roll_word, bytes_of<Exchange>(), plan_.blocks,
                        plan_.ticket);
    const bool together = roll.all_are_running(kCountersCleared);
    set_counter(exchange_.runs_relays, together);
    signal_peer<PIPE_FIX>(kRollCalled);
    return together;
  }

  AICORE void run_leg() {
    for (int64_t first = leg_.chunks().first; first < leg_.chunks().end; first += kWindow) {
      const Chunks window = leg_.window(first);
      order<PIPE_MTE1, PIPE_MTE2>();
      order<PIPE_FIX, PIPE_M>();
      for (int64_t index = first; index < window.end; ++index) send_grams(index);
      order<PIPE_FIX, PIPE_M>();
      for (int64_t index = first; index < window.end; ++index) prepare(index);
      for (int slice = 0; slice < kSlices; ++slice) run_slice(slice, window);
      for (int64_t index = first; index < window.end; ++index) write_output(index);
    }
    // The vector cores read the last output before they store the state.
    const bool ended = leg_.ends_scan() && leg_.scan.sequence.length > 0;
    if (may_overflow(a_) && ended && vectors_store_state(plan_, leg_.scan)) {
      signal_peer<PIPE_FIX>(kFinalStateReady);
    }
  }

  // A short chunk is padded with zeros, which then change nothing.
  AICORE void load_tokens(Tokens dst, const pk_tensor& src, int64_t token) const {
    const int rows = leg_.scan.chunk_rows(token);
    dst.load(leg_.scan.at(a_, src, token), rows, src.stride[1]);
    if (rows < kChunk) dst.from_row(rows).load(exchange_.zeros, kChunk - rows);
  }

  AICORE void send_grams(int64_t index) {
    const Held chunk = held(index);
    const ChunkExchange exchange = exchange_.chunk(index);
    const Accumulator<kChunk, kChunk> kk{on_.sum.address}, qk{on_.other_sum.address};
    load_tokens(chunk.k, a_.k, index * kChunk);
    load_tokens(chunk.q, a_.q, index * kChunk);
    order<PIPE_MTE2, PIPE_MTE1>();
    cube_.assign(kk, chunk.k, chunk.k.transposed());
    kk.store<float>(exchange.kk);
    cube_.assign(qk, chunk.q, chunk.k.transposed());
    qk.store<float>(exchange.qk);
    signal_peer<PIPE_FIX>(kGramsReady);
  }

  AICORE void prepare(int64_t index) {
    const Held chunk = held(index);
    const ChunkExchange exchange = exchange_.chunk(index);
    load_tokens(chunk.v, a_.v, index * kChunk);
    await_peer(kOperandsReady);
    chunk.fractals.load(exchange.fractals,
                        (prescales(a_) ? kFractals : kKeyPrescales) * kFractalSide);
    chunk.attention.load(exchange.attention);
    chunk.decay.load(exchange.decay);
    order<PIPE_MTE2, PIPE_MTE1>();
    solve_diagonal(chunk);
    solve_below_diagonal(chunk);
    scale_columns(chunk.scaled_x, chunk.x, chunk, kKeysFromStart);
    if (prescales(a_)) {
      scale_columns(chunk.scaled_k, chunk.k.transposed(), chunk, kKeyPrescales, 1);
      scale_columns(chunk.scaled_q, chunk.q.transposed(), chunk, kQueryPrescales, 1);
      prepare_tokens(chunk, chunk.scaled_k, chunk.scaled_q);
    } else {
      prepare_tokens(chunk, chunk.k.transposed(), chunk.q.transposed());
    }
  }

  // `k` and `q` have a column for each token.
  template <class Columns>
  AICORE void prepare_tokens(const Held& chunk, Columns k, Columns q) {
    cube_.assign(on_.sum, chunk.scaled_x, k.transposed());
    on_.sum.keep(chunk.w);
    scale_columns(chunk.scaled_k, k, chunk, kKeysToEnd);
    scale_columns(chunk.scaled_q, q, chunk, kQueriesFromStart);
  }

  // The vector cores invert the 2 x 2 blocks on the diagonal. Each merge doubles their size with
  // X += X C X, where the coupling C is the part of N between two neighbours.
  AICORE void solve_diagonal(const Held& chunk) {
    const Accumulator<kChunk, kFractalSide> x_sum{on_.sum.address}, cx{on_.other_sum.address};
    const Fractals<kBands> x{chunk.fractals.fractal(kPairsInverse).address};
    for (int i = 0; i < kBands; ++i) {
      cube_.assign(x_sum.fractal(i), x.fractal(i), on_.identities.fractal(0));
    }
    for (int merge = 0; merge < kMerges; ++merge) {
      if (merge > 0) x_sum.keep(x);
      for (int i = 0; i < kBands; ++i) {
        const int coupling = kCouplings + merge * kBands + i;
        cube_.assign(cx.fractal(i), chunk.fractals.fractal(coupling), x.fractal(i));
      }
      cx.keep(chunk.partial);
      for (int i = 0; i < kBands; ++i) {
        cube_.add(x_sum.fractal(i), x.fractal(i), chunk.partial.fractal(i));
      }
    }
    for (int i = 0; i < kBands; ++i) x_sum.fractal(i).keep(chunk.x.fractal(i, i));
  }

  // Forward substitution by fractals, one diagonal at a time: X[i, j] = X[i, i] sum N[i, k] X[k,
  // j].
  AICORE void solve_below_diagonal(const Held& chunk) {
    const Accumulator<kChunk, kFractalSide> x_sum{on_.sum.address}, nx{on_.other_sum.address};
    for (int below = 1; below < kBands; ++below) {
      for (int j = 0, i = below; i < kBands; ++j, ++i) {
        for (int k = j; k < i; ++k) {
          cube_.run(k > j, nx.fractal(j), chunk.fractals.fractal(below_diagonal(i, k)),
                    chunk.x.fractal(k, j));
        }
      }
      nx.keep(chunk.partial);
      for (int j = 0, i = below; i < kBands; ++j, ++i) {
        cube_.assign(x_sum.fractal(j), chunk.x.fractal(i, i), chunk.partial.fractal(j));
      }
      for (int j = 0, i = below; i < kBands; ++j, ++i) x_sum.fractal(j).keep(chunk.x.fractal(i, j));
    }
  }

  // dst = src times one of the chunk's diagonal matrices.
  template <int Rows, bool Transposed>
  AICORE void scale_columns(Matrix<T, Rows, kChunk> dst, Matrix<T, Rows, kChunk, Transposed> src,
                            const Held& chunk, FractalIndex diagonal, int parts = 2) {
    const Accumulator<Rows, kChunk> sum{on_.sum.address};
    for (int part = 0; part < parts; ++part) {
      for (int i = 0; i < kBands; ++i) {
        cube_.run(part > 0, sum.strip(i), src, chunk.fractals.fractal(diagonal + part * kBands + i),
                  i * kFractalSide);
      }
    }
    sum.keep(dst);
  }

  AICORE bool has_state_before(int64_t index) const {
    return index > 0 || has_initial_state(a_, leg_.scan.n);
  }

  AICORE void run_slice(int slice, Chunks window) {
    const Chunks own = leg_.chunks_of(slice);
    for (int64_t index = window.first; index < window.end; ++index) {
      if (!own.holds(index)) continue;
      const Held chunk = held(index);
      const bool has_state = has_state_before(index);
      if (index > own.first) {
        split_off(chunk.state[slice], slice);
        on_.state[slice].keep(on_.state_low);
      } else if (has_state) {
        receive_state(chunk.state[slice], slice);
      }
      advance_state(chunk, slice, has_state);
      if (index + 1 == own.end) leg_.ends_scan() ? finish_scan(slice) : hand_on_state(slice);
    }
  }

  // `state` is a whole one, in the orientation that the kernels hold it in.
  AICORE void load_slice(State dst, Gm state, int slice) const {
    if (plan_.v_first) {
      VFirstState{dst.address}.load(state + slice * kSliceColumns * kHeadSize);
    } else {
      dst.load(state + slice * kSliceColumns, kHeadSize, kHeadSize);
    }
  }

  template <class Stored>
  AICORE void store_slice(Gm state, int slice) const {
    const StateSum sum = on_.state[slice];
    if (plan_.v_first) {
      VFirstStateSum{sum.address}.store<Stored>(state + slice * kSliceColumns * kHeadSize);
    } else {
      sum.store<Stored>(state + slice * kSliceColumns, kHeadSize, kHeadSize);
    }
  }

  AICORE void receive_state(State high, int slice) const {
    Gm parts = exchange_.initial_state;
    if (leg_.number > 0) {
      const Baton baton = baton_of(plan_, leg_.baton);
      await_counter(baton.counter(slice), leg_.number);
      parts = baton.state;
    } else if (slice == 0) {
      await_peer(kInitialStateReady);
    }
    order<PIPE_MTE1, PIPE_MTE2>();
    load_slice(high, parts, slice);
    load_slice(on_.state_low, parts + kStateElements, slice);
    order<PIPE_MTE2, PIPE_MTE1>();
  }

  // Adds a multiple of `part` to the state, or assigns it. `factor` is that multiple of the
  // identity.
  AICORE void multiply_state(bool adds, int slice, State part, Fractals<1> factor) {
    cube_.run(adds, on_.state[slice].stacked(), part.stacked(), factor);
  }

  // Leaves the low part in the accumulator.
  AICORE void split_off(State high, int slice) {
    on_.state[slice].keep(high);
    multiply_state(true, slice, high, on_.identities.fractal(1));
  }

  template <class Left>
  AICORE void add_times_state(Accumulator<kChunk, kSliceColumns> sum, Left left, State state) {
    if (plan_.v_first) {
      cube_.add(sum, left, VFirstState{state.address}.transposed());
    } else {
      cube_.add(sum, left, state);
    }
  }

  AICORE void advance_state(const Held& chunk, int slice, bool has_state) {
    const Accumulator<kChunk, kSliceColumns> sum{on_.sum.address};
    const Matrix<T, kChunk, kSliceColumns> u = chunk.u.template strip<kSliceColumns>(slice);
    const State high = chunk.state[slice];
    cube_.assign(sum, chunk.x, chunk.v.template strip<kSliceColumns>(slice));
    if (has_state) add_times_state(sum, chunk.w, high);
    sum.keep(u);
    if (has_state) {
      multiply_state(false, slice, on_.state_low, chunk.decay.fractal(0));
      multiply_state(true, slice, high, chunk.decay.fractal(1));
      multiply_state(true, slice, high, chunk.decay.fractal(0));
    }
    const StateSum state = on_.state[slice];
    if (plan_.v_first) {
      cube_.run(has_state, VFirstStateSum{state.address}, u.transposed(),
                chunk.scaled_k.transposed());
    } else {
      cube_.run(has_state, state, chunk.scaled_k, u);
    }
  }

  // The next leg gets the very parts that this one would have gone on with, so the results do not
  // depend on where a scan is cut.
  AICORE void hand_on_state(int slice) {
    const Baton baton = baton_of(plan_, leg_.baton);
    store_slice<T>(baton.state, slice);
    split_off(on_.state_low, slice);
    store_slice<T>(baton.state + kStateElements, slice);
    pipe_barrier(PIPE_ALL);
    set_counter(baton.counter(slice), leg_.number + 1);
  }

  AICORE void finish_scan(int slice) const {
    if (vectors_store_state(plan_, leg_.scan)) {
      store_slice<float>(exchange_.final_state, slice);
      if (slice == kSlices - 1 && !may_overflow(a_)) signal_peer<PIPE_FIX>(kFinalStateReady);
    } else if (final_states(a_).dtype != PK_ABSENT) {
      store_slice<float>(final_rows(plan_, leg_.scan, 0).first, slice);
    }
  }

  AICORE void write_output(int64_t index) {
    const Held chunk = held(index);
    const Gm out = leg_.scan.at(a_, a_.out, index * kChunk);
    const TokenSum sums = index % 2 ? on_.other_sum : on_.sum;
    for (int slice = 0; slice < kSlices; ++slice) {
      if (!leg_.chunks_of(slice).holds(index)) continue;
      const Accumulator<kChunk, kSliceColumns> sum = sums.strip<kSliceColumns>(slice);
      cube_.assign(sum, chunk.attention, chunk.u.template strip<kSliceColumns>(slice));
      if (has_state_before(index))
        add_times_state(sum, chunk.scaled_q.transposed(), chunk.state[slice]);
      sum.store<T>(out + slice * kSliceColumns, leg_.scan.chunk_rows(index * kChunk),
                   a_.v.shape[2] * kHeadSize);
    }
  }

  const DeltaPlan& plan_;
  const pk_gated_delta_args& a_;
  const Exchange exchange_;
  const OnChip on_{};
  Multiplier cube_;
  Leg leg_{};
};

}  // namespace pk::ascend
