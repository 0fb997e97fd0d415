// Reading a call's fields, for both the checks and the kernels.
#pragma once

#include "abi.h"

namespace pk {

// The forward call that a backward call belongs to.
static inline pk_causal_attention_args forward_call(const pk_causal_attention_backward_args& b) {
  pk_causal_attention_args a = {};
  a.size = sizeof a;
  a.q = b.q, a.k = b.k, a.v = b.v, a.prefix_k = b.prefix_k, a.prefix_v = b.prefix_v;
  a.scale = b.scale, a.scale_is_set = b.scale_is_set, a.window = b.window;
  a.cu_seqlens_q = b.cu_seqlens_q, a.cu_seqlens_k = b.cu_seqlens_k;
  a.key_valid = b.key_valid, a.indices = b.indices;
  a.out = b.forward_out, a.lse = b.forward_lse;
  return a;
}

static inline int64_t chosen_key(const pk_causal_attention_args& a, int64_t batch, int64_t query,
                                 int64_t n) {
  const pk_tensor& t = a.indices;
  const int64_t at = batch * t.stride[0] + query * t.stride[1] + n * t.stride[2];
  return t.dtype == PK_INT32 ? static_cast<const int32_t*>(t.data)[at]
                             : static_cast<const int64_t*>(t.data)[at];
}

}  // namespace pk
