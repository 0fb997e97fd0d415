/* Linear layers and routed experts, on weights that are read in place.
 *
 * Private: only the Python code of the same wheel calls these, and they may change in any release.
 */
#ifndef PREFILLKIT_LINEAR_ABI_H_
#define PREFILLKIT_LINEAR_ABI_H_

#include "../runtime/abi.h"

/* How a weight of N outputs and K inputs is stored. Its rows, and its scale's, have unit stride.
 * Scales are fp32. Those of FP8 and FP4 may be E8M0 bytes. */
enum pk_weight_format {
  PK_WEIGHT_FLOAT = 0, /* [N, K], with no scale */
  PK_WEIGHT_INT8 = 1,  /* [N, K rounded up to 64] rotated bytes, with [N] scales */
  PK_WEIGHT_FP8 = 2,   /* [N, K] E4M3 bytes, with a scale for each block of 128 x 128 */
  PK_WEIGHT_FP4 = 3 /* [N, K / 2] bytes of E2M1, the low nibble first, with a scale for each 32 */
};

/* Up to four layers on one input. Their weights have one dtype, and so have their scales. */
typedef struct pk_linear_args {
  int64_t size;
  int64_t format;
  pk_tensor x; /* [M, K] */
  pk_tensor weight;
  pk_tensor scale;
  pk_tensor bias; /* [N], optional */
  pk_tensor out;  /* [M, N] */
  pk_tensor weight1;
  pk_tensor scale1;
  pk_tensor bias1;
  pk_tensor out1;
  pk_tensor weight2;
  pk_tensor scale2;
  pk_tensor bias2;
  pk_tensor out2;
  pk_tensor weight3;
  pk_tensor scale3;
  pk_tensor bias3;
  pk_tensor out3;
  int64_t is_gated; /* there are two layers, and `out` gets silu(first) * second */
  double limit;     /* gated: the first is held below this, and the second within it */
} pk_linear_args;

/* Each token's sum of shares * down(silu(gate(x)) * up(x)), over the experts that it chose. */
typedef struct pk_routed_experts_args {
  int64_t size;
  int64_t format;
  pk_tensor x;       /* [T, H] */
  pk_tensor choices; /* [T, k]; a number that is no expert's adds nothing */
  pk_tensor shares;  /* [T, k] */
  pk_tensor gate;    /* E weights of I outputs, stacked, as are their scales */
  pk_tensor up;
  pk_tensor down; /* E weights of H outputs */
  pk_tensor gate_scale;
  pk_tensor up_scale;
  pk_tensor down_scale;
  pk_tensor out; /* [T, H] fp32, with unit stride along H */
  /* Optional, for a backward pass: [T * k, 2 I] in x's dtype. Its first rows get gate(x) and up(x)
   * for the choices that name an expert, sorted stably by that. */
  pk_tensor kept;
  double limit;
  /* Optional, for experts that are not stacked: each one's own data for those six tensors. */
  const void* const* addresses;
} pk_routed_experts_args;

/* The rotation and rounding that inputs and weights get for an int8 product. */
typedef struct pk_round_rows_args {
  int64_t size;
  pk_tensor x;      /* [M, K] */
  pk_tensor codes;  /* [M, K rounded up to 64] bytes, dense */
  pk_tensor scales; /* [M] fp32, dense */
} pk_round_rows_args;

PK_API int32_t pk_private_linear_workspace(const pk_linear_args* args, const pk_context* context,
                                           int64_t* bytes);
PK_API int32_t pk_private_linear(const pk_linear_args* args, const pk_context* context);
PK_API int32_t pk_private_routed_experts_workspace(const pk_routed_experts_args* args,
                                                   const pk_context* context, int64_t* bytes);
PK_API int32_t pk_private_routed_experts(const pk_routed_experts_args* args,
                                         const pk_context* context);
PK_API int32_t pk_private_round_rows_workspace(const pk_round_rows_args* args,
                                               const pk_context* context, int64_t* bytes);
PK_API int32_t pk_private_round_rows(const pk_round_rows_args* args, const pk_context* context);

#endif
