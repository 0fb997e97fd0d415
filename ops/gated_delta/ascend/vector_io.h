// What the chunked kernel's vector cores and the update share.
#pragma once

#include "../../runtime/ascend/strided.h"
#include "scans.h"

namespace pk::ascend {

AICORE inline void load_initial_state(const DeltaPlan& plan, const StridedIo& io, const Scan& scan,
                                      Ub<float> state, int first_row, int rows) {
  const pk_gated_delta_args& a = plan.args;
  const int64_t slot = initial_slot(a, scan.n);
  if (slot == kPadding) return fill(state, 0.0f, rows * kHeadSize);
  const pk_tensor& states = a.states.dtype != PK_ABSENT ? a.states : a.initial_state;
  io.load(state, state_rows(plan, states, slot, scan.head, first_row), rows, kHeadSize);
}

// Whether the last output of a scan in fp16 is not finite. `scratch` holds two rows.
AICORE inline bool overflowed(const pk_gated_delta_args& a, const StridedIo& io, const Scan& scan,
                              Ub<float> scratch) {
  constexpr float kLargestSum = 65504.0f * kHeadSize;
  io.load(scratch, {scan.at(a, a.out, scan.sequence.length - 1), 1, 0}, 1, kHeadSize);
  sum_rows<kHeadSize>(scratch + kHeadSize, scratch, 1);
  const float sum = read_scalar(scratch, kHeadSize);
  return !(sum >= -kLargestSum && sum <= kLargestSum);
}

// Zeroes share `share` of `shares` of a scan's output. The outbox holds kTile elements.
AICORE inline void zero_output(const pk_gated_delta_args& a, Outbox& outbox, const Scan& scan,
                               int share, int shares) {
  for (int64_t token = share * kPanelRows; token < scan.sequence.length;
       token += shares * kPanelRows) {
    const int rows = static_cast<int>(least<int64_t>(kPanelRows, scan.sequence.length - token));
    const Ub<Bits> zeros = outbox.acquire();
    fill<Bits>(zeros, 0, rows * kHeadSize);
    outbox.begin_stores();
    transfer_rows<Direction::kStore, kHeadSize>(zeros, scan.at(a, a.out, token), rows,
                                                a.v.shape[2] * kHeadSize);
    outbox.end_stores();
  }
}

// This core's part of the rows after the last sequence.
AICORE inline void zero_unused_rows(const pk_gated_delta_args& a, Outbox& outbox, VectorCore core) {
  const Span unused = unused_span(a.cu_seqlens, a.q.shape[1]);
  for (int head = 0; unused.length > 0 && head < a.v.shape[2]; ++head) {
    zero_output(a, outbox, {0, head, unused}, (core.number + head) % core.count, core.count);
  }
}

}  // namespace pk::ascend
