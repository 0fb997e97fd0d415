/* RMSNorm and rope in one pass.
 *
 * Private: only the Python code of the same wheel calls it, and it may change in any release. */
#ifndef PREFILLKIT_NORM_ROPE_ABI_H_
#define PREFILLKIT_NORM_ROPE_ABI_H_

#include "../runtime/abi.h"

/* Each head is normalised if asked, times the weight plus its offset, and then has R values
 * rotated: its last, in pairs of neighbours, or with `halves` its first, value i with i + R / 2. */
typedef struct pk_norm_rope_args {
  int64_t size;
  pk_tensor x;      /* [T, H, D] */
  pk_tensor weight; /* [D], optional */
  pk_tensor cos;    /* [T, R], R even and at most D */
  pk_tensor sin;    /* [T, R] */
  pk_tensor out;    /* [T, H, D] */
  int64_t normalises;
  double eps;
  double weight_offset;
  int64_t halves;
} pk_norm_rope_args;

PK_API int32_t pk_private_norm_rope_workspace(const pk_norm_rope_args* args,
                                              const pk_context* context, int64_t* bytes);
PK_API int32_t pk_private_norm_rope(const pk_norm_rope_args* args, const pk_context* context);

#endif
