// The convolution's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../../runtime/cpu/snapshot_values.h"
#include "../validate.h"

namespace pk {
namespace {

void require_index_values(const pk_conv1d_qkv_args& a) {
  const int64_t tokens = a.x.shape[1], slots = a.conv_states.shape[0];
  require_bounds(a.cu_seqlens, tokens);
  require_slots("cache_indices", a.cache_indices, 1, slots, a.pad_slot_id);
  if (!present(a.num_accepted_tokens)) return;
  const int64_t room = a.conv_states.shape[2] - a.weight.shape[1] + 2;
  for (int64_t n = 0; n < a.num_accepted_tokens.shape[0]; ++n) {
    if (pool_slot(a.cache_indices, n, 0, slots, a.pad_slot_id) == kPadding) continue;
    require_drafts(a.num_accepted_tokens, n, sequence_span(a.cu_seqlens, n, tokens).length, room);
  }
}

void require_safe_slots(const pk_conv1d_qkv_args& a) {
  require_snapshot_values(a, a.conv_states, a.cache_indices, a.x);
}

void require_index_values(const pk_conv1d_qkv_backward_args& a) {
  require_bounds(a.cu_seqlens, a.x.shape[1]);
}

}  // namespace
}  // namespace pk

PK_CPU_ENTRY_POINTS(pk_conv1d_qkv, pk_conv1d_qkv_args, kConv1dQkv,
                    pk::validated(args, pk::Snapshots::kTaken), pk::require_index_values,
                    pk::require_safe_slots)

PK_CPU_ENTRY_POINTS(pk_conv1d_qkv_backward, pk_conv1d_qkv_backward_args, kConv1dQkvBackward,
                    pk::validated(args), pk::require_index_values)
