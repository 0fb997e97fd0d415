// The gated delta rule token by token on the vector cores, for decode and verification. It also
// redoes the scans that overflowed in the chunked kernel.
//
// A core takes one scan at a time and keeps its whole fp32 state in UB, in the orientation that the
// pool has. The state is read once, and written once for each slot that it goes to.
#pragma once

#include "../../runtime/ascend/slots.h"
#include "gates.h"
#include "vector_io.h"

namespace pk::ascend {

struct UpdateBuffers {
  UbArena arena{};
  Ub<float> state = arena.take<float>(kStateElements);
  // One token as loaded: q, k and v, then g and beta in a block each.
  Ub<Bits> loaded = arena.take<Bits>(3 * kHeadSize);
  Ub<float> loaded_g = arena.take<float>(8);
  Ub<float> loaded_beta = arena.take<float>(8);
  Ub<float> q = arena.take<float>(kHeadSize);
  Ub<float> k = arena.take<float>(kHeadSize);
  Ub<float> v = arena.take<float>(kHeadSize);
  Ub<float> g = arena.take<float>(8);
  Ub<float> beta = arena.take<float>(8);
  Ub<float> scalars = arena.take<float>(8);
  Ub<float> projection = arena.take<float>(kHeadSize);
  Ub<float> ones = arena.take<float>(kTile);
  // Together, these two are StridedIo's scratch.
  Ub<float> panel = arena.take<float>(kTile);
  Ub<float> scratch = arena.take<float>(kTile);
  Ub<Bits> outbox = arena.take<Bits>(2 * kTile);
};
static_assert(UpdateBuffers{}.arena.used <= kUbBytes);

class DeltaUpdate {
 public:
  AICORE explicit DeltaUpdate(const DeltaPlan& plan)
      : plan_(plan),
        a_(plan.args),
        io_(ub_.panel, 2 * kTile),
        outbox_(ub_.outbox, kTile),
        raw_gates_(a_, ub_.scratch) {}

  AICORE void run() {
    const VectorCore core = start_vector_core(plan_.blocks);
    const int64_t heads = a_.v.shape[2];
    const int64_t scans = sequence_count(a_.cu_seqlens, a_.q.shape[0]) * heads;
    if (plan_.checks_slots) check_slots(a_, a_.states, a_.state_indices, a_.q, columns());
    fill(ub_.ones, 1.0f, kTile);
    for (int64_t index = core.number; index < scans; index += core.count) {
      const int64_t n = index / heads;
      scan_ = {n, index % heads, sequence_span(a_.cu_seqlens, n, a_.q.shape[1])};
      if (scan_.sequence.length > 0) plan_.redoes ? redo_scan() : update_scan();
    }
    if (!plan_.redoes) zero_unused_rows(a_, outbox_, core);
    outbox_.close();
    pipe_barrier(PIPE_ALL);
  }

 private:
  AICORE int64_t columns() const { return a_.slot_per_token ? a_.state_indices.shape[1] : 1; }

  AICORE void update_scan() {
    const int64_t start =
        state_slot(a_, scan_.n, rollback_column(a_.num_accepted_tokens, scan_.n, columns() - 1));
    if (start == kPadding) return zero_output(a_, outbox_, scan_, 0, 1);

    start_tokens();
    io_.load(ub_.state, pool_rows(start), kHeadSize, kHeadSize);
    run_tokens();
    if (!a_.slot_per_token) store_state(start);
  }

  // Padding has zeros for outputs, so it is never redone.
  AICORE void redo_scan() {
    if (!overflowed(a_, io_, scan_, ub_.state)) return;
    start_tokens();
    load_initial_state(plan_, io_, scan_, ub_.state, 0, kHeadSize);
    run_tokens();
    if (final_states(a_).dtype != PK_ABSENT) {
      io_.store(final_rows(plan_, scan_, 0), ub_.state, kHeadSize, kHeadSize);
    }
  }

  AICORE void start_tokens() {
    fetch_token(0);
    raw_gates_.select_head(io_, scan_.head);
  }

  AICORE void run_tokens() {
    for (int64_t token = 0; token < scan_.sequence.length; ++token) {
      const Gates gates = unpack_token();
      if (token + 1 < scan_.sequence.length) fetch_token(token + 1);
      advance_state(gates);
      write_output(token);
      if (a_.slot_per_token && token < columns()) store_state(state_slot(a_, scan_.n, token));
    }
  }

  struct Gates {
    float decay;
    float beta;
  };

  AICORE Strided pool_rows(int64_t slot) const {
    return state_rows(plan_, a_.states, slot, scan_.head, 0);
  }

  AICORE void store_state(int64_t slot) const {
    if (slot != kPadding) io_.store(pool_rows(slot), ub_.state, kHeadSize, kHeadSize);
  }

  AICORE void fetch_token(int64_t token) const {
    order<PIPE_V, PIPE_MTE2>();
    transfer<Direction::kLoad>(ub_.loaded, scan_.at(a_, a_.q, token), kHeadSize);
    transfer<Direction::kLoad>(ub_.loaded + kHeadSize, scan_.at(a_, a_.k, token), kHeadSize);
    transfer<Direction::kLoad>(ub_.loaded + 2 * kHeadSize, scan_.at(a_, a_.v, token), kHeadSize);
    fetch_gate(ub_.loaded_g, scan_.at(a_, a_.g, token));
    fetch_gate(ub_.loaded_beta, scan_.at(a_, a_.beta, token));
  }

  AICORE static void fetch_gate(Ub<float> loaded, Gm src) {
    if (src.dtype == PK_FLOAT32) {
      transfer<Direction::kLoad>(loaded, src, 1);
    } else {
      transfer<Direction::kLoad>(loaded.as<Bits>(), src, 1);
    }
  }

  AICORE static void unpack_gate(Ub<float> dst, Ub<float> loaded, int64_t dtype) {
    if (dtype == PK_FLOAT32) {
      copy(dst, loaded, 8);
    } else {
      widen(dst, loaded.as<Bits>(), dtype, 1);
    }
  }

  AICORE Gates unpack_token() const {
    order<PIPE_MTE2, PIPE_V>();
    widen(ub_.q, ub_.loaded, a_.q.dtype, 3 * kHeadSize);
    if (a_.l2norm) {
      head_norms(ub_.scalars, ub_.q, ub_.scratch, 2);
      divide_rows<kHeadSize>(ub_.q, ub_.q, ub_.scalars, 2);
    }
    unpack_gate(ub_.g, ub_.loaded_g, a_.g.dtype);
    unpack_gate(ub_.beta, ub_.loaded_beta, a_.beta.dtype);
    raw_gates_.apply(ub_.g, ub_.beta, 1);
    exponential(ub_.g, ub_.g, 1);
    return {read_scalar(ub_.g, 0), read_scalar(ub_.beta, 0)};
  }

  AICORE Ub<float> state_panel(int row) const { return ub_.state + row * kHeadSize; }

  // projection = by_key @ S
  AICORE void project(Ub<float> by_key) const {
    if (plan_.v_first) {
      for (int row = 0; row < kHeadSize; row += kPanelRows) {
        scale_columns<kHeadSize>(ub_.panel, state_panel(row), by_key, kPanelRows);
        sum_rows<kHeadSize>(ub_.projection + row, ub_.panel, kPanelRows);
      }
      return;
    }
    scale_rows<kHeadSize>(ub_.panel, ub_.state, by_key, kPanelRows);
    for (int row = kPanelRows; row < kHeadSize; row += kPanelRows) {
      scale_rows<kHeadSize>(ub_.scratch, state_panel(row), by_key + row, kPanelRows);
      add(ub_.panel, ub_.panel, ub_.scratch, kTile);
    }
    for (int count = kTile / 2; count >= kHeadSize; count /= 2) {
      add(count == kHeadSize ? ub_.projection : ub_.panel, ub_.panel, ub_.panel + count, count);
    }
  }

  AICORE void advance_state(Gates gates) const {
    for (int row = 0; row < kHeadSize; row += kPanelRows) {
      multiply(state_panel(row), state_panel(row), gates.decay, kTile);
    }
    project(ub_.k);
    const Ub<float> correction = ub_.v;
    subtract(correction, ub_.v, ub_.projection, kHeadSize);
    multiply(correction, correction, gates.beta, kHeadSize);

    const Ub<float> by_row = plan_.v_first ? correction : ub_.k;
    const Ub<float> by_column = plan_.v_first ? ub_.k : correction;
    scale_columns<kHeadSize>(ub_.panel, ub_.ones, by_column, kPanelRows);
    for (int row = 0; row < kHeadSize; row += kPanelRows) {
      scale_rows<kHeadSize>(ub_.scratch, ub_.panel, by_row + row, kPanelRows);
      add(state_panel(row), state_panel(row), ub_.scratch, kTile);
    }
  }

  AICORE void write_output(int64_t token) {
    project(ub_.q);
    multiply(ub_.projection, ub_.projection, plan_.scale, kHeadSize);
    narrow(outbox_.acquire(), ub_.projection, a_.out.dtype, kHeadSize);
    outbox_.send(scan_.at(a_, a_.out, token), kHeadSize);
  }

  const DeltaPlan& plan_;
  const pk_gated_delta_args& a_;
  const UpdateBuffers ub_{};
  const StridedIo io_;
  Outbox outbox_;
  RawGates raw_gates_;
  Scan scan_{};
};

}  // namespace pk::ascend
