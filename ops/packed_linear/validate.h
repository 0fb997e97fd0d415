// The checks on a call of the packed Linear.
#pragma once

#include "../runtime/entry.h"
#include "abi.h"

namespace pk {

inline pk_packed_linear_args validated(const pk_packed_linear_args* given) {
  const pk_packed_linear_args a = read_struct(given);
  require(a.bits == 4 || a.bits == 8, "bits must be 4 or 8");
  require_tensor("x", a.x, Kind::kFloat, {kAnySize, kAnySize});
  const int64_t inputs = a.x.shape[1], in_byte = 8 / a.bits;
  require(inputs <= 1 << 24 && inputs % in_byte == 0, "K must be at most 2^24, and even for FP4");
  require_tensor("weight", a.weight, Kind::kBytes, {kAnySize, inputs / in_byte});
  const int64_t outputs = a.weight.shape[0];
  const Kind kind = a.scale.dtype == PK_FLOAT32 ? Kind::kFloat : Kind::kBytes;
  const auto blocks = [](int64_t size, int64_t block) { return size / block + (size % block > 0); };
  if (a.bits == 4) require_tensor("scale", a.scale, kind, {outputs, blocks(inputs, 32)});
  if (a.bits == 8)
    require_tensor("scale", a.scale, kind, {blocks(outputs, 128), blocks(inputs, 128)});
  require(is_dense(a.weight, 2, 1) && is_dense(a.scale, 2, 1),
          "weight and scale must have unit stride along K");
  require_tensor("out", a.out, Kind::kFloat, {a.x.shape[0], outputs});
  return a;
}

}  // namespace pk
