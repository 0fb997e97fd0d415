// The checks on a call of the softmax pooling.
#pragma once

#include "../runtime/entry.h"
#include "abi.h"

namespace pk {

inline pk_softmax_pool_args validated(const pk_softmax_pool_args* given) {
  const pk_softmax_pool_args a = read_struct(given);
  require_tensor("bias", a.bias, Kind::kFloat, {kAnySize, kAnySize});
  const int64_t rate = a.bias.shape[0], projected = a.bias.shape[1];
  require(rate >= 1 && rate <= 4096, "the rate must be 1 to 4096");
  require(projected >= 1 && projected <= 1 << 24, "P must be 1 to 2^24");
  require_tensor("groups", a.groups, Kind::kFloat, {kAnySize, kAnySize, kAnySize, 2 * projected});
  const int64_t* shape = a.groups.shape;
  require(shape[2] == rate || (shape[2] == 2 * rate && projected % 2 == 0),
          "W must be the rate, or twice that with an even P");
  require_tensor("opens", a.opens, Kind::kFlag, {shape[0], shape[1]});
  require(a.opens.dtype == PK_BOOL, "opens must be bool");
  require_tensor("out", a.out, Kind::kFloat, {shape[0], shape[1], projected * rate / shape[2]});
  return a;
}

}  // namespace pk
