// The checks on a call of the gated norm.
#pragma once

#include "../runtime/entry.h"
#include "abi.h"

namespace pk {

inline pk_gated_norm_args validated(const pk_gated_norm_args* given) {
  const pk_gated_norm_args a = read_struct(given);
  require_tensor("x", a.x, Kind::kFloat, {kAnySize, kAnySize});
  const int64_t rows = a.x.shape[0], width = a.x.shape[1];
  require(width >= 1 && width <= 1 << 24, "D must be 1 to 2^24");
  require_optional("weight", a.weight, Kind::kFloat, {width});
  require_optional("gate", a.gate, Kind::kFloat, {rows, width});
  require_tensor("out", a.out, Kind::kFloat, {rows, width});
  for (const pk_tensor* t : {&a.x, &a.gate, &a.out}) {
    require(!present(*t) || (t->dtype == a.x.dtype && is_dense(*t, 2, 1)),
            "x, gate and out must have one dtype, and unit stride along D");
  }
  return a;
}

}  // namespace pk
