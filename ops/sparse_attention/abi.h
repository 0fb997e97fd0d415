/* Attention over a window of rows and chosen entries, with a sink. From ABI 2. */
#ifndef PREFILLKIT_SPARSE_ATTENTION_ABI_H_
#define PREFILLKIT_SPARSE_ATTENTION_ABI_H_

#include "../runtime/abi.h"

/* q, kv, entries and out have one dtype, and unit stride along D. A range leaves out its end. */
typedef struct pk_sparse_attention_args {
  int64_t size;
  pk_tensor q;           /* [T, H, D] */
  pk_tensor kv;          /* [N, D] */
  pk_tensor window;      /* [T, 2]: each query's range of kv */
  pk_tensor sinks;       /* [H] */
  double scale;          /* zero means D^-0.5 */
  pk_tensor entries;     /* [E, D], optional; it comes with one of the next two */
  pk_tensor indices;     /* [T, K]: rows of entries; -1 is skipped */
  pk_tensor entry_range; /* [T, 2] */
  pk_tensor kv_valid;    /* [N], optional: zero hides a row of kv */
  pk_tensor out;         /* [T, H, D] */
  int64_t scale_is_set;  /* from ABI 4: non-zero makes a scale of zero mean 0 */
} pk_sparse_attention_args;

PK_API int32_t pk_sparse_attention_workspace(const pk_sparse_attention_args* args,
                                             const pk_context* context, int64_t* bytes);
PK_API int32_t pk_sparse_attention(const pk_sparse_attention_args* args, const pk_context* context);

#endif
