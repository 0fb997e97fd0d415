#pragma once

#include "../runtime/entry.h"
#include "abi.h"

namespace pk {

inline pk_scale_args validated(const pk_scale_args* given) {
  const pk_scale_args a = read_struct(given);
  require_tensor("x", a.x, Kind::kFloat, {kAnySize});
  require_tensor("out", a.out, Kind::kFloat, {a.x.shape[0]});
  return a;
}

}  // namespace pk
