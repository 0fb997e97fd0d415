/* RMSNorm and a SiLU gate in one pass, for prefillkit.patch.
 *
 * Private: only prefillkit's Python code calls it. Plugins of other releases export it too, so its
 * struct only grows. */
#ifndef PREFILLKIT_GATED_NORM_ABI_H_
#define PREFILLKIT_GATED_NORM_ABI_H_

#include "../runtime/abi.h"

/* out = x * rsqrt(mean(x^2) + eps) * (weight + weight_offset) * silu(gate), along each row.
 * x, gate and out have one dtype, and unit stride along D. */
typedef struct pk_gated_norm_args {
  int64_t size;
  pk_tensor x;      /* [rows, D] */
  pk_tensor weight; /* [D]; if absent, x is not normalised */
  pk_tensor gate;   /* [rows, D], optional */
  pk_tensor out;    /* [rows, D] */
  double eps;
  double weight_offset;
  int64_t sigmoid; /* the gate is sigmoid(gate); only the CPU takes this */
} pk_gated_norm_args;

PK_API int32_t pk_private_gated_norm_workspace(const pk_gated_norm_args* args,
                                               const pk_context* context, int64_t* bytes);
PK_API int32_t pk_private_gated_norm(const pk_gated_norm_args* args, const pk_context* context);

/* The gradients of that call. Each has its tensor's shape, and is present exactly when that is. */
typedef struct pk_gated_norm_backward_args {
  int64_t size;
  pk_tensor x;
  pk_tensor weight;
  pk_tensor gate;
  double eps;
  double weight_offset;
  pk_tensor grad_out; /* read */
  pk_tensor grad_x;
  pk_tensor grad_weight;
  pk_tensor grad_gate;
  int64_t sigmoid;
} pk_gated_norm_backward_args;

PK_API int32_t pk_private_gated_norm_backward_workspace(const pk_gated_norm_backward_args* args,
                                                        const pk_context* context, int64_t* bytes);
PK_API int32_t pk_private_gated_norm_backward(const pk_gated_norm_backward_args* args,
                                              const pk_context* context);

#endif
