// The host-side checks that every backend runs on a gated delta rule call.
#pragma once

#include "../runtime/entry.h"
#include "abi.h"

namespace pk {

enum class DeltaMode { kChunk, kUpdate };

constexpr int64_t kMaxDeltaHeadSize = 256;
// Even without tokens, each head of each sequence is visited.
constexpr int64_t kMostDeltaStates = 1 << 28;

inline pk_gated_delta_args validated(const pk_gated_delta_args* given, DeltaMode mode) {
  const pk_gated_delta_args a = read_struct(given);
  require_tensor("q", a.q, Kind::kFloat, {kAnySize, kAnySize, kAnySize, kAnySize});
  const int64_t batch = a.q.shape[0], tokens = a.q.shape[1];
  const int64_t key_heads = a.q.shape[2], key_size = a.q.shape[3];
  const int64_t heads = a.v.shape[2], value_size = a.v.shape[3];
  require_tensor("k", a.k, Kind::kFloat, {batch, tokens, key_heads, key_size});
  require_tensor("v", a.v, Kind::kFloat, {batch, tokens, kAnySize, kAnySize});
  require_tensor("g", a.g, Kind::kFloat, {batch, tokens, heads});
  require_tensor("beta", a.beta, Kind::kFloat, {batch, tokens, heads});
  require_tensor("out", a.out, Kind::kFloat, {batch, tokens, heads, value_size});
  require(a.k.dtype == a.q.dtype && a.v.dtype == a.q.dtype && a.out.dtype == a.q.dtype,
          "q, k, v and out must have one dtype");
  require_optional("A_log", a.A_log, Kind::kFloat, {heads});
  require_optional("dt_bias", a.dt_bias, Kind::kFloat, {heads});
  require(present(a.A_log) || !present(a.dt_bias), "dt_bias needs A_log");
  require(a.use_beta_sigmoid_in_kernel || !a.allow_neg_eigval,
          "allow_neg_eigval needs use_beta_sigmoid_in_kernel");
  require(key_heads > 0 && heads > 0 && heads % key_heads == 0, "Hv must be a multiple of Hk");
  require(std::min(key_size, value_size) > 0 && std::max(key_size, value_size) <= kMaxDeltaHeadSize,
          "K and V must be 1 to 256");
  require(
      is_dense(a.q, 4, 1) && is_dense(a.k, 4, 1) && is_dense(a.v, 4, 1) && is_dense(a.out, 4, 4),
      "q, k and v need unit stride on their last axis, and out must be contiguous");

  const int64_t sequences = count_sequences(a.cu_seqlens, batch);
  require(heads <= kMostDeltaStates / std::max<int64_t>(sequences, 1),
          "the sequences times Hv must be at most 2^28");
  require_optional("initial_state", a.initial_state, Kind::kFloat,
                   {sequences, heads, key_size, value_size});
  require_optional("final_state", a.final_state, Kind::kFloat,
                   {sequences, heads, key_size, value_size});
  require_optional("state_indices", a.state_indices, Kind::kIndex,
                   {sequences, a.slot_per_token ? kAnySize : 1});
  require_optional("has_initial_state", a.has_initial_state, Kind::kFlag, {sequences});
  require_optional("num_accepted_tokens", a.num_accepted_tokens, Kind::kIndex, {sequences});
  if (present(a.states)) {
    require_tensor("states", a.states, Kind::kFloat,
                   {present(a.state_indices) ? kAnySize : sequences, heads, key_size, value_size});
    require(!present(a.initial_state) && !present(a.final_state),
            "states excludes initial_state and final_state");
  } else {
    require(mode == DeltaMode::kChunk && !present(a.state_indices) &&
                !present(a.has_initial_state) && !a.all_have_state,
            "the update, state_indices and has_initial_state need states");
  }
  if (a.slot_per_token) {
    require(mode == DeltaMode::kUpdate && present(a.state_indices) && a.state_indices.shape[1] > 0,
            "slot_per_token needs the update and at least one column of state_indices");
  } else {
    require(!present(a.num_accepted_tokens), "num_accepted_tokens needs slot_per_token");
  }
  return a;
}

}  // namespace pk
