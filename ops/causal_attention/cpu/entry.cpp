// The causal attention's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../../runtime/cpu/index_values.h"
#include "../validate.h"

namespace pk {
namespace {

void require_sequences(const pk_causal_attention_args& a) {
  const bool is_paged = present(a.page_table);
  const int64_t page_size = a.k.shape[1];
  require_bounds(a.cu_seqlens_q, a.q.shape[1]);
  require_bounds(a.cu_seqlens_k, is_paged ? INT64_MAX : a.k.shape[1]);
  for (int64_t n = 0; n + 1 < a.cu_seqlens_q.shape[0]; ++n) {
    const int64_t keys = sequence_span(a.cu_seqlens_k, n, INT64_MAX).length;
    require(keys >= sequence_span(a.cu_seqlens_q, n, INT64_MAX).length,
            "a sequence has fewer keys than queries");
    if (!is_paged) continue;
    require(keys <= a.page_table.shape[1] * page_size, "a sequence has more keys than its pages");
    for (int64_t page = 0; page * page_size < keys; ++page) {
      require_within("page_table", n, index_at(a.page_table, n, page), 0, a.k.shape[0] - 1);
    }
  }
}

void require_chosen_keys(const pk_causal_attention_args& a) {
  for (int64_t batch = 0; batch < a.indices.shape[0]; ++batch) {
    for (int64_t t = 0; t < a.indices.shape[1]; ++t) {
      for (int64_t n = 0; n < a.indices.shape[2]; ++n) {
        require_within("indices", batch, chosen_key(a, batch, t, n), -1, a.k.shape[1] - 1);
      }
    }
  }
}

void require_index_values(const pk_causal_attention_args& a) {
  if (present(a.cu_seqlens_q)) require_sequences(a);
  if (present(a.indices)) require_chosen_keys(a);
}

void require_forward_index_values(const pk_causal_attention_backward_args& b) {
  require_index_values(forward_call(b));
}

}  // namespace
}  // namespace pk

PK_CPU_ENTRY_POINTS(pk_causal_attention, pk_causal_attention_args, kCausalAttention,
                    pk::validated(args), pk::require_index_values)
PK_CPU_ENTRY_POINTS(pk_causal_attention_backward, pk_causal_attention_backward_args,
                    kCausalAttentionBackward, pk::validated(args), pk::require_forward_index_values)
