/* A Linear layer that sums in fp32, for prefillkit.patch.
 *
 * Private: only the Python code of the same wheel calls it, and it may change in any release. */
#ifndef PREFILLKIT_WIDENING_LINEAR_ABI_H_
#define PREFILLKIT_WIDENING_LINEAR_ABI_H_

#include "../runtime/abi.h"

typedef struct pk_widening_linear_args {
  int64_t size;
  pk_tensor x;      /* [M, K] */
  pk_tensor weight; /* [N, K] */
  pk_tensor bias;   /* [N], optional */
  pk_tensor out;    /* [M, N] */
} pk_widening_linear_args;

PK_API int32_t pk_private_widening_linear_workspace(const pk_widening_linear_args* args,
                                                    const pk_context* context, int64_t* bytes);
PK_API int32_t pk_private_widening_linear(const pk_widening_linear_args* args,
                                          const pk_context* context);

#endif
