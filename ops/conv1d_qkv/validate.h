// The host-side checks that every backend runs on a convolution call.
#pragma once

#include "../runtime/entry.h"
#include "abi.h"

namespace pk {

constexpr int64_t kMostChannels = 1 << 24;

inline pk_conv1d_qkv_args validated(const pk_conv1d_qkv_args* given) {
  const pk_conv1d_qkv_args a = read_struct(given);
  if (a.flags & ~int64_t{PK_CONV1D_SILU | PK_CONV1D_L2NORM}) {
    throw Error{PK_UNSUPPORTED, "flags sets a bit that this library predates; upgrade it"};
  }
  require_tensor("x", a.x, Kind::kFloat, {kAnySize, kAnySize, kAnySize});
  const int64_t channels = a.x.shape[2], width = a.weight.shape[1];
  require(channels <= kMostChannels, "D must be at most 2^24");
  require_tensor("weight", a.weight, Kind::kFloat, {channels, kAnySize});
  require(width >= 2 && width <= 4, "weight must have 2 to 4 taps");
  require_optional("bias", a.bias, Kind::kFloat, {channels});
  require_tensor("out", a.out, Kind::kFloat, {elements_of(a.x, 3)});
  require(is_dense(a.x, 3, 1) && is_dense(a.out, 1, 1), "x and out need unit stride along D");
  require(a.head_dim > 0 && a.q_dim >= 0 && a.k_dim >= 0 && a.q_dim % a.head_dim == 0 &&
              a.k_dim % a.head_dim == 0 && a.q_dim <= channels - a.k_dim,
          "q_dim and k_dim must be multiples of head_dim that fit in D");

  const int64_t sequences = count_sequences(a.cu_seqlens, a.x.shape[0]);
  require_optional("cache_indices", a.cache_indices, Kind::kIndex, {sequences});
  require_optional("has_initial_state", a.has_initial_state, Kind::kFlag, {sequences});
  require_optional("num_accepted_tokens", a.num_accepted_tokens, Kind::kIndex, {sequences});
  if (present(a.conv_states)) {
    require_tensor("conv_states", a.conv_states, Kind::kFloat,
                   {present(a.cache_indices) ? kAnySize : sequences, channels, kAnySize});
    require(a.conv_states.shape[2] >= width - 1, "conv_states needs at least W - 1 columns");
  } else {
    require(!present(a.cache_indices) && !present(a.has_initial_state) && !a.all_have_state &&
                !present(a.num_accepted_tokens),
            "cache_indices, has_initial_state and num_accepted_tokens need conv_states");
  }
  return a;
}

}  // namespace pk
