// The checks on a call of the gated norm.
#pragma once

#include "../runtime/gradients.h"
#include "abi.h"

namespace pk {

// The inputs that a call and its backward pass share.
template <class Args>
void require_norm_inputs(const Args& a) {
  require_tensor("x", a.x, Kind::kFloat, {kAnySize, kAnySize});
  const int64_t rows = a.x.shape[0], width = a.x.shape[1];
  require(width >= 1 && width <= 1 << 24, "D must be 1 to 2^24");
  require_optional("weight", a.weight, Kind::kFloat, {width});
  require_optional("gate", a.gate, Kind::kFloat, {rows, width});
}

inline pk_gated_norm_args validated(const pk_gated_norm_args* given) {
  const pk_gated_norm_args a = read_struct(given);
  require_norm_inputs(a);
  require_tensor("out", a.out, Kind::kFloat, {a.x.shape[0], a.x.shape[1]});
  for (const pk_tensor* t : {&a.x, &a.gate, &a.out}) {
    require(!present(*t) || (t->dtype == a.x.dtype && is_dense(*t, 2, 1)),
            "x, gate and out must have one dtype, and unit stride along D");
  }
  return a;
}

inline pk_gated_norm_args validated_with_silu(const pk_gated_norm_args* given) {
  const pk_gated_norm_args a = validated(given);
  if (a.sigmoid) throw Error{PK_UNSUPPORTED, "the gate is sigmoid, expected silu"};
  return a;
}

inline pk_gated_norm_backward_args validated(const pk_gated_norm_backward_args* given) {
  const pk_gated_norm_backward_args a = read_struct(given);
  require_norm_inputs(a);
  require_incoming_gradient("grad_out", a.grad_out, a.x, 2);
  require_gradient("grad_x", a.grad_x, a.x, 2);
  require_gradient("grad_weight", a.grad_weight, a.weight, 1);
  require_gradient("grad_gate", a.grad_gate, a.gate, 2);
  return a;
}

}  // namespace pk
