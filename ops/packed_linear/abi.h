/* A Linear layer on FP4 or FP8 weights and their scales, as DeepSeek stores them.
 *
 * Private: only the Python code of the same wheel calls it, and it may change in any release. */
#ifndef PREFILLKIT_PACKED_LINEAR_ABI_H_
#define PREFILLKIT_PACKED_LINEAR_ABI_H_

#include "../runtime/abi.h"

/* FP4 is E2M1, the low nibble first, with a scale for each 32 of a row. FP8 is E4M3, with a scale
 * for each block of 128 x 128. Rows of the weight and of the scale have unit stride. */
typedef struct pk_packed_linear_args {
  int64_t size;
  pk_tensor x;      /* [M, K] */
  pk_tensor weight; /* bytes: [N, K / 2] or [N, K] */
  pk_tensor scale;  /* fp32, or E8M0 bytes */
  pk_tensor out;    /* [M, N] */
  int64_t bits;     /* 4 or 8 */
} pk_packed_linear_args;

PK_API int32_t pk_private_packed_linear_workspace(const pk_packed_linear_args* args,
                                                  const pk_context* context, int64_t* bytes);
PK_API int32_t pk_private_packed_linear(const pk_packed_linear_args* args,
                                        const pk_context* context);

#endif
