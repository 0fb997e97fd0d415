/* Causal attention with grouped query heads, and its gradients. From ABI 4. */
#ifndef PREFILLKIT_CAUSAL_ATTENTION_ABI_H_
#define PREFILLKIT_CAUSAL_ATTENTION_ABI_H_

#include "../runtime/abi.h"

/* All tensors with an axis D have one dtype, and unit stride along it. D is a multiple of 16 up to
 * 256. A sequence's queries align to the end of its keys. */
typedef struct pk_causal_attention_args {
  int64_t size;
  pk_tensor q;            /* [B, T, H, D] */
  pk_tensor k;            /* [B, S, Hkv, D], or with page_table [pages, page size, Hkv, D] */
  pk_tensor v;            /* like k */
  double scale;           /* zero means D^-0.5 */
  int64_t scale_is_set;   /* non-zero makes a scale of zero mean 0 */
  pk_tensor cu_seqlens_q; /* [N + 1], optional; needs B = 1 */
  pk_tensor cu_seqlens_k; /* [N + 1], with cu_seqlens_q */
  pk_tensor key_valid;    /* [B, S], optional: zero hides a key */
  int64_t window;         /* if not zero, a query sees this many keys up to its own */
  pk_tensor indices;      /* [B, T, K], optional: a query sees just these keys; -1 is skipped */
  pk_tensor prefix_k;     /* [P, Hkv, D], optional: keys that come before every sequence's own */
  pk_tensor prefix_v;     /* with prefix_k */
  pk_tensor page_table;   /* [N, M], optional, with cu_seqlens_k: each sequence's pages */
  int64_t int8;           /* non-zero allows both products in 8 bits, to about 1.5% */
  pk_tensor out;          /* [B, T, H, D] */
  pk_tensor lse;          /* [B, T, H] float32, optional: the log of the softmax's denominator */
} pk_causal_attention_args;

PK_API int32_t pk_causal_attention_workspace(const pk_causal_attention_args* args,
                                             const pk_context* context, int64_t* bytes);
PK_API int32_t pk_causal_attention(const pk_causal_attention_args* args, const pk_context* context);

/* The fields of a forward call without pages, what it wrote, and the gradient of each input. */
typedef struct pk_causal_attention_backward_args {
  int64_t size;
  pk_tensor q;
  pk_tensor k;
  pk_tensor v;
  double scale;
  int64_t scale_is_set;
  pk_tensor cu_seqlens_q;
  pk_tensor cu_seqlens_k;
  pk_tensor key_valid;
  int64_t window;
  pk_tensor indices;
  pk_tensor prefix_k;
  pk_tensor prefix_v;
  pk_tensor forward_out;
  pk_tensor forward_lse;
  pk_tensor grad_out;
  pk_tensor grad_q;
  pk_tensor grad_k;
  pk_tensor grad_v;
  pk_tensor grad_prefix_k;
  pk_tensor grad_prefix_v;
} pk_causal_attention_backward_args;

PK_API int32_t pk_causal_attention_backward_workspace(const pk_causal_attention_backward_args* args,
                                                      const pk_context* context, int64_t* bytes);
PK_API int32_t pk_causal_attention_backward(const pk_causal_attention_backward_args* args,
                                            const pk_context* context);

#endif
