// The host-side checks that every backend runs on a convolution call.
#pragma once

#include "../runtime/gradients.h"
#include "../runtime/snapshots.h"
#include "abi.h"

namespace pk {

constexpr int64_t kMostChannels = 1 << 24;

// The inputs that a call and its backward pass share. Returns the number of sequences.
template <class Args>
int64_t require_conv1d_inputs(const Args& a) {
  if (a.flags & ~int64_t{PK_CONV1D_SILU | PK_CONV1D_L2NORM}) {
    throw Error{PK_UNSUPPORTED, "flags sets a bit that this library predates; upgrade it"};
  }
  require_tensor("x", a.x, Kind::kFloat, {kAnySize, kAnySize, kAnySize});
  const int64_t channels = a.x.shape[2], width = a.weight.shape[1];
  require(channels <= kMostChannels, "D must be at most 2^24");
  require_tensor("weight", a.weight, Kind::kFloat, {channels, kAnySize});
  require(width >= 2 && width <= 4, "weight must have 2 to 4 taps");
  require_optional("bias", a.bias, Kind::kFloat, {channels});
  require(is_dense(a.x, 3, 1), "x needs unit stride along D");
  require(a.head_dim > 0 && a.q_dim >= 0 && a.k_dim >= 0 && a.q_dim % a.head_dim == 0 &&
              a.k_dim % a.head_dim == 0 && a.q_dim <= channels - a.k_dim,
          "q_dim and k_dim must be multiples of head_dim that fit in D");
  return count_sequences(a.cu_seqlens, a.x.shape[0]);
}

inline pk_conv1d_qkv_args validated(const pk_conv1d_qkv_args* given,
                                    Snapshots support = Snapshots::kRefused) {
  pk_conv1d_qkv_args a = read_struct(given);
  default_pad_slot_id(a);
  require_dtypes(predates(a, a.pad_slot_id_is_set), a.bias, a.cu_seqlens, a.conv_states,
                 a.cache_indices, a.has_initial_state, a.num_accepted_tokens);
  const int64_t sequences = require_conv1d_inputs(a);
  const int64_t channels = a.x.shape[2], width = a.weight.shape[1];
  require_tensor("out", a.out, Kind::kFloat, {elements_of(a.x, 3)});
  require(is_dense(a.out, 1, 1), "out needs unit stride");
  require_optional("cache_indices", a.cache_indices, Kind::kIndex, {sequences});
  require_optional("has_initial_state", a.has_initial_state, Kind::kFlag, {sequences});
  require_optional("num_accepted_tokens", a.num_accepted_tokens, Kind::kIndex, {sequences});
  require_optional("conv_states", a.conv_states, Kind::kFloat,
                   {present(a.cache_indices) ? kAnySize : sequences, channels, kAnySize});
  require_writable("conv_states", a.conv_states, 3);
  if (present(a.conv_states)) {
    require(a.conv_states.shape[2] >= width - 1, "conv_states needs at least W - 1 columns");
  } else {
    require(!present(a.cache_indices) && !present(a.has_initial_state) && !a.all_have_state &&
                !present(a.num_accepted_tokens),
            "cache_indices, has_initial_state and num_accepted_tokens need conv_states");
  }
  const int64_t columns = present(a.conv_states) ? a.conv_states.shape[2] : width - 1;
  require_snapshots(a, support, a.conv_states, sequences, {kAnySize, channels, columns});
  require(!present(a.snapshot_offsets) || !present(a.num_accepted_tokens),
          "snapshot_offsets excludes num_accepted_tokens");
  return a;
}

inline pk_conv1d_qkv_backward_args validated(const pk_conv1d_qkv_backward_args* given) {
  const pk_conv1d_qkv_backward_args a = read_struct(given);
  const int64_t sequences = require_conv1d_inputs(a);
  const int64_t batch = a.x.shape[0], tokens = a.x.shape[1], channels = a.x.shape[2];
  require_optional("initial_states", a.initial_states, Kind::kFloat,
                   {sequences, channels, a.weight.shape[1] - 1});
  require_tensor("grad_q", a.grad_q, Kind::kFloat, {batch, tokens, a.q_dim});
  require_tensor("grad_k", a.grad_k, Kind::kFloat, {batch, tokens, a.k_dim});
  require_tensor("grad_v", a.grad_v, Kind::kFloat, {batch, tokens, channels - a.q_dim - a.k_dim});
  require_gradient("grad_x", a.grad_x, a.x, 3);
  require_gradient("grad_weight", a.grad_weight, a.weight, 2);
  require_gradient("grad_bias", a.grad_bias, a.bias, 1);
  require_gradient("grad_initial_states", a.grad_initial_states, a.initial_states, 3);
  return a;
}

}  // namespace pk
