// The checks on a call of the widening Linear.
#pragma once

#include "../runtime/entry.h"
#include "abi.h"

namespace pk {

inline pk_widening_linear_args validated(const pk_widening_linear_args* given) {
  const pk_widening_linear_args a = read_struct(given);
  require_tensor("x", a.x, Kind::kFloat, {kAnySize, kAnySize});
  require_tensor("weight", a.weight, Kind::kFloat, {kAnySize, a.x.shape[1]});
  require_optional("bias", a.bias, Kind::kFloat, {a.weight.shape[0]});
  require_tensor("out", a.out, Kind::kFloat, {a.x.shape[0], a.weight.shape[0]});
  return a;
}

}  // namespace pk
