// The host-side checks that every backend runs on a causal attention call.
#pragma once

#include "../runtime/gradients.h"
#include "fields.h"

namespace pk {

inline void require_rows_like_q(const pk_tensor& q, int rank,
                                std::initializer_list<pk_tensor> tensors) {
  for (const pk_tensor& t : tensors) {
    require(!present(t) || (t.dtype == q.dtype && is_dense(t, rank, 1)),
            "every tensor with an axis D must have q's dtype, and unit stride along D");
  }
}

inline void require_keys(const pk_causal_attention_args& a) {
  constexpr int64_t kMostKeys = 1 << 29;
  const int64_t batch = a.q.shape[0], size = a.q.shape[3];
  const bool is_paged = present(a.page_table);
  require_tensor("k", a.k, Kind::kFloat, {is_paged ? kAnySize : batch, kAnySize, kAnySize, size});
  const int64_t keys = a.k.shape[1], heads = a.k.shape[2];
  require_tensor("v", a.v, Kind::kFloat, {a.k.shape[0], keys, heads, size});
  require(heads >= 1 && a.q.shape[2] % heads == 0, "H must be a multiple of Hkv");
  require(present(a.prefix_k) == present(a.prefix_v), "prefix_k and prefix_v must come together");
  require_optional("prefix_k", a.prefix_k, Kind::kFloat, {kAnySize, heads, size});
  require_optional("prefix_v", a.prefix_v, Kind::kFloat, {a.prefix_k.shape[0], heads, size});
  require(keys <= kMostKeys && (!present(a.prefix_k) || a.prefix_k.shape[0] <= kMostKeys) &&
              (!is_paged || a.page_table.shape[1] <= kMostKeys / std::max<int64_t>(keys, 1)),
          "a sequence and a prefix must each have at most 2^29 keys");
}

inline void require_selection(const pk_causal_attention_args& a) {
  const int64_t batch = a.q.shape[0], queries = a.q.shape[1], keys = a.k.shape[1];
  const int64_t sequences = count_sequences(a.cu_seqlens_q, batch);
  const bool is_packed = present(a.cu_seqlens_q);
  require(is_packed == present(a.cu_seqlens_k), "cu_seqlens_q and cu_seqlens_k must come together");
  require_optional("cu_seqlens_k", a.cu_seqlens_k, Kind::kIndex, {sequences + 1});
  require_optional("key_valid", a.key_valid, Kind::kFlag, {batch, keys});
  require_optional("indices", a.indices, Kind::kIndex, {batch, queries, kAnySize});
  require_optional("page_table", a.page_table, Kind::kIndex, {sequences, kAnySize});
  require(a.window >= 0, "window must not be negative");
  require(is_packed || present(a.indices) || keys >= queries, "S must be at least T");
  require(!present(a.page_table) || (is_packed && !present(a.key_valid)),
          "page_table needs cu_seqlens_k, and takes no key_valid");
  require(!present(a.indices) || !(is_packed || a.window || present(a.prefix_k)),
          "indices takes no cu_seqlens, window or prefix");
}

inline pk_causal_attention_args validated(const pk_causal_attention_args* given) {
  pk_causal_attention_args a = read_struct(given);
  require_tensor("q", a.q, Kind::kFloat, {kAnySize, kAnySize, kAnySize, kAnySize});
  const auto [batch, queries, heads, size] = a.q.shape;
  require(size >= 16 && size <= 256 && size % 16 == 0, "D must be a multiple of 16 up to 256");
  default_scale(a, size);
  require_dtypes(false, a.cu_seqlens_q, a.cu_seqlens_k, a.key_valid, a.indices, a.prefix_k,
                 a.prefix_v, a.page_table, a.lse);
  require_keys(a);
  require_selection(a);
  require_tensor("out", a.out, Kind::kFloat, {batch, queries, heads, size});
  require_writable("out", a.out, 4);
  require_optional("lse", a.lse, Kind::kFloat, {batch, queries, heads});
  require_writable("lse", a.lse, 3);
  require(!present(a.lse) || a.lse.dtype == PK_FLOAT32, "lse must be float32");
  require_rows_like_q(a.q, 4, {a.q, a.k, a.v, a.out});
  require_rows_like_q(a.q, 3, {a.prefix_k, a.prefix_v});
  return a;
}

inline pk_causal_attention_backward_args validated(const pk_causal_attention_backward_args* given) {
  pk_causal_attention_backward_args b = read_struct(given);
  const pk_causal_attention_args forward = forward_call(b);
  b.scale = validated(&forward).scale;
  require(present(b.forward_lse), "forward_lse is absent");
  require_incoming_gradient("grad_out", b.grad_out, b.q, 4);
  require_gradient("grad_q", b.grad_q, b.q, 4);
  require_gradient("grad_k", b.grad_k, b.k, 4);
  require_gradient("grad_v", b.grad_v, b.v, 4);
  require_gradient("grad_prefix_k", b.grad_prefix_k, b.prefix_k, 3);
  require_gradient("grad_prefix_v", b.grad_prefix_v, b.prefix_v, 3);
  require_rows_like_q(b.q, 4, {b.grad_out, b.grad_q, b.grad_k, b.grad_v});
  require_rows_like_q(b.q, 3, {b.grad_prefix_k, b.grad_prefix_v});
  return b;
}

}  // namespace pk
