/* DeepSeek-V4's compressor: each channel of a group's rows, weighted by a softmax over them.
 *
 * Private: only the Python code of the same wheel calls it, and it may change in any release. */
#ifndef PREFILLKIT_SOFTMAX_POOL_ABI_H_
#define PREFILLKIT_SOFTMAX_POOL_ABI_H_

#include "../runtime/abi.h"

/* A row holds P values and then their P gates. Either W = rate and P = D, or groups overlap: W and
 * P are twice that, and the first `rate` rows give their first D channels, the others their last.
 */
typedef struct pk_softmax_pool_args {
  int64_t size;
  pk_tensor groups; /* [B, G, W, 2 P] */
  pk_tensor bias;   /* [rate, P], added to the gates */
  pk_tensor opens;  /* [B, G] bool: with overlap, such a group leaves out its first `rate` rows */
  pk_tensor out;    /* [B, G, D] */
} pk_softmax_pool_args;

PK_API int32_t pk_private_softmax_pool_workspace(const pk_softmax_pool_args* args,
                                                 const pk_context* context, int64_t* bytes);
PK_API int32_t pk_private_softmax_pool(const pk_softmax_pool_args* args, const pk_context* context);

#endif
