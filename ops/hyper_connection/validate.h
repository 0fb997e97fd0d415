// The checks on a call of a hyper-connection.
#pragma once

#include "../runtime/entry.h"
#include "abi.h"

namespace pk {

inline void require_streams(const pk_tensor& streams) {
  require_tensor("streams", streams, Kind::kFloat, {kAnySize, kAnySize, kAnySize});
  require(streams.shape[1] >= 1 && streams.shape[1] <= PK_MOST_STREAMS, "N must be 1 to 8");
  require(streams.shape[2] >= 1 && streams.shape[2] <= 1 << 24, "D must be 1 to 2^24");
}

inline pk_hyper_collapse_args validated(const pk_hyper_collapse_args* given) {
  const pk_hyper_collapse_args a = read_struct(given);
  require_streams(a.streams);
  const int64_t tokens = a.streams.shape[0], n = a.streams.shape[1], width = a.streams.shape[2];
  const bool mixes = a.projection.shape[0] != n;
  const int64_t logits = mixes ? n * (n + 2) : n;
  require_tensor("projection", a.projection, Kind::kFloat, {logits, n * width});
  require_tensor("base", a.base, Kind::kFloat, {logits});
  require_tensor("scale", a.scale, Kind::kFloat, {mixes ? 3 : 1});
  require_tensor("out", a.out, Kind::kFloat, {tokens, width});
  if (mixes) require_tensor("mixing", a.mixing, Kind::kFloat, {tokens, logits - n});
  require(a.iterations <= 1 << 16, "there must be at most 2^16 iterations");
  return a;
}

inline pk_hyper_expand_args validated(const pk_hyper_expand_args* given) {
  const pk_hyper_expand_args a = read_struct(given);
  require_streams(a.streams);
  const int64_t tokens = a.streams.shape[0], n = a.streams.shape[1], width = a.streams.shape[2];
  require_tensor("update", a.update, Kind::kFloat, {tokens, width});
  require_tensor("post", a.post, Kind::kFloat, {tokens, n});
  require_tensor("comb", a.comb, Kind::kFloat, {tokens, n, n});
  require_tensor("out", a.out, Kind::kFloat, {tokens, n, width});
  return a;
}

}  // namespace pk
