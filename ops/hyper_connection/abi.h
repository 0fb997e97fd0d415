/* DeepSeek-V4's hyper-connections: N residual streams in place of one, for N up to 8.
 *
 * Private: only the Python code of the same wheel calls it, and it may change in any release. */
#ifndef PREFILLKIT_HYPER_CONNECTION_ABI_H_
#define PREFILLKIT_HYPER_CONNECTION_ABI_H_

#include "../runtime/abi.h"

#define PK_MOST_STREAMS 8

/* A token's normalised streams are projected to M = N + N + N x N logits: for the gates by which
 * they are summed, for post, and for comb. With M = N there are only the first. */
typedef struct pk_hyper_collapse_args {
  int64_t size;
  pk_tensor streams;    /* [T, N, D] */
  pk_tensor projection; /* [M, N D] */
  pk_tensor base;       /* [M] */
  pk_tensor scale;      /* [3], or [1] with M = N */
  pk_tensor out;        /* [T, D] */
  pk_tensor mixing;     /* [T, M - N]: post, and then comb; unused with M = N */
  int64_t iterations;   /* of Sinkhorn's normalisation */
  double norm_eps;
  double eps;
} pk_hyper_collapse_args;

PK_API int32_t pk_private_hyper_collapse_workspace(const pk_hyper_collapse_args* args,
                                                   const pk_context* context, int64_t* bytes);
PK_API int32_t pk_private_hyper_collapse(const pk_hyper_collapse_args* args,
                                         const pk_context* context);

/* out[j] = post[j] * update + the sum over i of comb[i][j] * streams[i] */
typedef struct pk_hyper_expand_args {
  int64_t size;
  pk_tensor streams; /* [T, N, D] */
  pk_tensor update;  /* [T, D] */
  pk_tensor post;    /* [T, N] */
  pk_tensor comb;    /* [T, N, N] */
  pk_tensor out;     /* [T, N, D] */
} pk_hyper_expand_args;

PK_API int32_t pk_private_hyper_expand_workspace(const pk_hyper_expand_args* args,
                                                 const pk_context* context, int64_t* bytes);
PK_API int32_t pk_private_hyper_expand(const pk_hyper_expand_args* args, const pk_context* context);

#endif
