// The host-side checks that every backend runs on a sparse attention call.
#pragma once

#include "../runtime/entry.h"
#include "abi.h"

namespace pk {

inline pk_sparse_attention_args validated(const pk_sparse_attention_args* given) {
  pk_sparse_attention_args a = read_struct(given);
  require_tensor("q", a.q, Kind::kFloat, {kAnySize, kAnySize, kAnySize});
  const int64_t queries = a.q.shape[0], heads = a.q.shape[1], size = a.q.shape[2];
  require(size >= 1 && size <= 512, "D must be 1 to 512");
  default_scale(a, size);
  require_dtypes(predates(a, a.scale_is_set), a.entries, a.indices, a.entry_range, a.kv_valid);
  require_tensor("kv", a.kv, Kind::kFloat, {kAnySize, size});
  require_tensor("window", a.window, Kind::kIndex, {queries, 2});
  require_tensor("sinks", a.sinks, Kind::kFloat, {heads});
  require_optional("entries", a.entries, Kind::kFloat, {kAnySize, size});
  require_optional("indices", a.indices, Kind::kIndex, {queries, kAnySize});
  require_optional("entry_range", a.entry_range, Kind::kIndex, {queries, 2});
  require_optional("kv_valid", a.kv_valid, Kind::kFlag, {a.kv.shape[0]});
  require_tensor("out", a.out, Kind::kFloat, {queries, heads, size});
  require_writable("out", a.out, 3);
  require(present(a.indices) + present(a.entry_range) == present(a.entries),
          "entries must come with exactly one of indices and entry_range");
  const auto like_q = [&](const pk_tensor& t, int rank) {
    return !present(t) || (t.dtype == a.q.dtype && is_dense(t, rank, 1));
  };
  require(like_q(a.q, 3) && like_q(a.kv, 2) && like_q(a.entries, 2) && like_q(a.out, 3),
          "q, kv, entries and out must have one dtype, and unit stride along D");
  return a;
}

}  // namespace pk
