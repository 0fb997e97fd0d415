// The host-side checks that every backend runs on a gated delta rule call.
#pragma once

#include "../runtime/gradients.h"
#include "../runtime/snapshots.h"
#include "abi.h"

namespace pk {

enum class DeltaMode { kChunk, kUpdate };

constexpr int64_t kMaxDeltaHeadSize = 256;
// Even without tokens, each head of each sequence is visited.
constexpr int64_t kMostDeltaStates = 1 << 28;
// The backward pass holds the states of all a key head's value heads.
constexpr int64_t kMostBackwardGroup = 256;

// The inputs that a call and its backward pass share. Returns the number of sequences.
template <class Args>
int64_t require_delta_inputs(const Args& a) {
  require_dtypes(predates(a, a.scale_is_set), a.A_log, a.dt_bias, a.cu_seqlens, a.initial_state);
  require_tensor("q", a.q, Kind::kFloat, {kAnySize, kAnySize, kAnySize, kAnySize});
  const int64_t batch = a.q.shape[0], tokens = a.q.shape[1];
  const int64_t key_heads = a.q.shape[2], key_size = a.q.shape[3];
  const int64_t heads = a.v.shape[2], value_size = a.v.shape[3];
  require_tensor("k", a.k, Kind::kFloat, {batch, tokens, key_heads, key_size});
  require_tensor("v", a.v, Kind::kFloat, {batch, tokens, kAnySize, kAnySize});
  require_tensor("g", a.g, Kind::kFloat, {batch, tokens, heads});
  require_tensor("beta", a.beta, Kind::kFloat, {batch, tokens, heads});
  require(a.k.dtype == a.q.dtype && a.v.dtype == a.q.dtype, "q, k and v must have one dtype");
  require_optional("A_log", a.A_log, Kind::kFloat, {heads});
  require_optional("dt_bias", a.dt_bias, Kind::kFloat, {heads});
  require(present(a.A_log) || !present(a.dt_bias), "dt_bias needs A_log");
  require(a.use_beta_sigmoid_in_kernel || !a.allow_neg_eigval,
          "allow_neg_eigval needs use_beta_sigmoid_in_kernel");
  require(key_heads > 0 && heads > 0 && heads % key_heads == 0, "Hv must be a multiple of Hk");
  require(std::min(key_size, value_size) > 0 && std::max(key_size, value_size) <= kMaxDeltaHeadSize,
          "K and V must be 1 to 256");
  require(is_dense(a.q, 4, 1) && is_dense(a.k, 4, 1) && is_dense(a.v, 4, 1),
          "q, k and v need unit stride on their last axis");

  const int64_t sequences = count_sequences(a.cu_seqlens, batch);
  require(heads <= kMostDeltaStates / std::max<int64_t>(sequences, 1),
          "the sequences times Hv must be at most 2^28");
  require_optional("initial_state", a.initial_state, Kind::kFloat,
                   {sequences, heads, key_size, value_size});
  return sequences;
}

inline pk_gated_delta_args validated(const pk_gated_delta_args* given, DeltaMode mode,
                                     Snapshots support = Snapshots::kRefused) {
  pk_gated_delta_args a = read_struct(given);
  const int64_t sequences = require_delta_inputs(a);
  default_pad_slot_id(a);
  require_dtypes(predates(a, a.scale_is_set), a.final_state, a.states, a.state_indices,
                 a.has_initial_state, a.num_accepted_tokens);
  default_scale(a, a.q.shape[3]);
  const int64_t heads = a.v.shape[2], key_size = a.q.shape[3], value_size = a.v.shape[3];
  require_tensor("out", a.out, Kind::kFloat, {a.v.shape[0], a.v.shape[1], heads, value_size});
  require(a.out.dtype == a.q.dtype, "q, k, v and out must have one dtype");
  require(is_dense(a.out, 4, 4), "out must be contiguous");
  require_optional("final_state", a.final_state, Kind::kFloat,
                   {sequences, heads, key_size, value_size});
  require_optional("state_indices", a.state_indices, Kind::kIndex,
                   {sequences, a.slot_per_token ? kAnySize : 1});
  require_optional("has_initial_state", a.has_initial_state, Kind::kFlag, {sequences});
  require_optional("num_accepted_tokens", a.num_accepted_tokens, Kind::kIndex, {sequences});
  require_optional("states", a.states, Kind::kFloat,
                   {present(a.state_indices) ? kAnySize : sequences, heads, key_size, value_size});
  require_writable("states", a.states, 4);
  require_writable("final_state", a.final_state, 4);
  if (present(a.states)) {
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
  require_snapshots(a, support, a.states, sequences, {kAnySize, heads, key_size, value_size});
  return a;
}

inline pk_gated_delta_backward_args validated(const pk_gated_delta_backward_args* given) {
  pk_gated_delta_backward_args a = read_struct(given);
  const int64_t sequences = require_delta_inputs(a);
  default_scale(a, a.q.shape[3]);
  require(a.v.shape[2] / a.q.shape[2] <= kMostBackwardGroup, "Hv / Hk must be at most 256");
  require_dtypes(predates(a, a.scale_is_set), a.grad_final_state);
  require_optional("grad_final_state", a.grad_final_state, Kind::kFloat,
                   {sequences, a.v.shape[2], a.q.shape[3], a.v.shape[3]});
  require_incoming_gradient("grad_out", a.grad_out, a.v, 4);
  require_gradient("grad_q", a.grad_q, a.q, 4);
  require_gradient("grad_k", a.grad_k, a.k, 4);
  require_gradient("grad_v", a.grad_v, a.v, 4);
  require_gradient("grad_g", a.grad_g, a.g, 3);
  require_gradient("grad_beta", a.grad_beta, a.beta, 3);
  require_gradient("grad_initial_state", a.grad_initial_state, a.initial_state, 4);
  require_gradient("grad_A_log", a.grad_A_log, a.A_log, 1);
  require_gradient("grad_dt_bias", a.grad_dt_bias, a.dt_bias, 1);
  return a;
}

}  // namespace pk
