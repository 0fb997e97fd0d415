// The checks on a call of the norm with rope.
#pragma once

#include "../runtime/entry.h"
#include "abi.h"

namespace pk {

inline pk_norm_rope_args validated(const pk_norm_rope_args* given) {
  const pk_norm_rope_args a = read_struct(given);
  require_tensor("x", a.x, Kind::kFloat, {kAnySize, kAnySize, kAnySize});
  const int64_t tokens = a.x.shape[0], width = a.x.shape[2];
  require(width >= 1 && width <= 1 << 16, "D must be 1 to 2^16");
  require_optional("weight", a.weight, Kind::kFloat, {width});
  require_tensor("cos", a.cos, Kind::kFloat, {tokens, kAnySize});
  require(a.cos.shape[1] % 2 == 0 && a.cos.shape[1] <= width, "R must be even, and at most D");
  require_tensor("sin", a.sin, Kind::kFloat, {tokens, a.cos.shape[1]});
  require_tensor("out", a.out, Kind::kFloat, {tokens, a.x.shape[1], width});
  return a;
}

}  // namespace pk
