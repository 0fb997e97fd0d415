// A scan is one value head of one sequence. This file says where its tokens and its states lie.
#pragma once

#include "plan.h"

namespace pk::ascend {

struct Scan {
  int64_t n;
  int64_t head;
  Span sequence;

  // Its head of q, k, v, g, beta or out, at one of its tokens.
  AICORE Gm at(const pk_gated_delta_args& a, const pk_tensor& tensor, int64_t token) const {
    const int64_t group = a.v.shape[2] / tensor.shape[2];
    return element(tensor, sequence.batch, sequence.first + token, head / group);
  }

  AICORE int chunk_rows(int64_t token) const {
    return static_cast<int>(least<int64_t>(kChunk, sequence.length - token));
  }
};

AICORE inline int64_t state_slot(const pk_gated_delta_args& a, int64_t n, int64_t column = 0) {
  return pool_slot(a.state_indices, n, column, a.states.shape[0], a.pad_slot_id);
}

// A state from `row` on, in the orientation that the kernels hold it in.
AICORE inline Strided state_rows(const DeltaPlan& plan, const pk_tensor& states, int64_t slot,
                                 int64_t head, int row) {
  const int64_t row_step = states.stride[plan.v_first ? 3 : 2];
  return {element(states, slot, head) + row * row_step, states.stride[plan.v_first ? 2 : 3],
          row_step};
}

// Sequence n's slot among the states that it starts from, or kPadding if it starts from zeros.
AICORE inline int64_t initial_slot(const pk_gated_delta_args& a, int64_t n) {
  if (a.states.dtype != PK_ABSENT) return read_slot(a, n, state_slot(a, n), a.states.shape[0]);
  return a.initial_state.dtype != PK_ABSENT ? n : kPadding;
}

AICORE inline bool has_initial_state(const pk_gated_delta_args& a, int64_t n) {
  return initial_slot(a, n) != kPadding;
}

// May be absent.
AICORE inline const pk_tensor& final_states(const pk_gated_delta_args& a) {
  return a.states.dtype != PK_ABSENT ? a.states : a.final_state;
}

AICORE inline Strided final_rows(const DeltaPlan& plan, const Scan& scan, int row) {
  return state_rows(plan, final_states(plan.args), state_slot(plan.args, scan.n), scan.head, row);
}

// The cube's operands have the inputs' dtype, and a state or a correction can outgrow fp16. That
// makes every later output of its scan infinite or NaN. The chunked kernel then leaves the scan's
// final state unwritten, and the update's kernel runs the scan again in fp32.
AICORE inline bool may_overflow(const pk_gated_delta_args& a) { return a.q.dtype == PK_FLOAT16; }

// Otherwise the cube stores the scan's final state itself, or there is none.
AICORE inline bool vectors_store_state(const DeltaPlan& plan, const Scan& scan) {
  if (final_states(plan.args).dtype == PK_ABSENT) return false;
  const Strided rows = final_rows(plan, scan, 0);
  return may_overflow(plan.args) || rows.first.dtype != PK_FLOAT32 ||
         rows.first.address % 32 != 0 || rows.element_step != 1 || rows.vector_step != kHeadSize;
}

}  // namespace pk::ascend
