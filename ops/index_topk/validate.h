// The host-side checks that every backend runs on an indexer call.
#pragma once

#include "../runtime/entry.h"
#include "abi.h"

namespace pk {

inline pk_index_topk_args validated(const pk_index_topk_args* given) {
  const pk_index_topk_args a = read_struct(given);
  require_tensor("q", a.q, Kind::kFloat, {kAnySize, kAnySize, kAnySize});
  const int64_t queries = a.q.shape[0], heads = a.q.shape[1], size = a.q.shape[2];
  require(size >= 1 && size <= 512 && heads <= 1 << 16, "D must be 1 to 512, and H at most 2^16");
  require_tensor("keys", a.keys, Kind::kFloat, {kAnySize, size});
  require(a.keys.shape[0] <= INT32_MAX, "keys must have fewer than 2^31 rows");
  require_tensor("weights", a.weights, Kind::kFloat, {queries, heads});
  require_tensor("key_range", a.key_range, Kind::kIndex, {queries, 2});
  require_tensor("out", a.out, Kind::kIndex, {queries, kAnySize});
  require_writable("out", a.out, 2);
  require(a.keys.dtype == a.q.dtype && a.out.dtype == PK_INT32,
          "keys must have q's dtype, and out must be int32");
  require(is_dense(a.q, 3, 1) && is_dense(a.keys, 2, 1) && is_dense(a.out, 2, 1),
          "q, keys and out need unit stride on their last axis");
  return a;
}

}  // namespace pk
