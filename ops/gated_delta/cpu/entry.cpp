// The gated delta rule's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../../runtime/cpu/snapshot_values.h"
#include "../validate.h"

namespace pk {
namespace {

void require_index_values(const pk_gated_delta_args& a) {
  const int64_t tokens = a.q.shape[1], slots = a.states.shape[0];
  const int64_t columns = a.state_indices.shape[1];
  require_bounds(a.cu_seqlens, tokens);
  require_slots("state_indices", a.state_indices, columns, slots, a.pad_slot_id);
  if (!a.slot_per_token) return;
  for (int64_t n = 0; n < a.state_indices.shape[0]; ++n) {
    for (int64_t column = 0; column < columns; ++column) {
      if (pool_slot(a.state_indices, n, column, slots, a.pad_slot_id) == kPadding) continue;
      require_drafts(a.num_accepted_tokens, n, sequence_span(a.cu_seqlens, n, tokens).length,
                     columns);
      break;
    }
  }
}

void require_safe_slots(const pk_gated_delta_args& a) {
  require_snapshot_values(a, a.states, a.state_indices, a.q);
}

void require_index_values(const pk_gated_delta_backward_args& a) {
  require_bounds(a.cu_seqlens, a.q.shape[1]);
}

}  // namespace
}  // namespace pk

PK_CPU_ENTRY_POINTS(pk_gated_delta_chunk, pk_gated_delta_args, kGatedDeltaChunk,
                    pk::validated(args, pk::DeltaMode::kChunk, pk::Snapshots::kTaken),
                    pk::require_index_values, pk::require_safe_slots)

PK_CPU_ENTRY_POINTS(pk_gated_delta_update, pk_gated_delta_args, kGatedDeltaUpdate,
                    pk::validated(args, pk::DeltaMode::kUpdate), pk::require_index_values)

PK_CPU_ENTRY_POINTS(pk_gated_delta_backward, pk_gated_delta_backward_args, kGatedDeltaBackward,
                    pk::validated(args), pk::require_index_values)
