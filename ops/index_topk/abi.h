/* Each query's k best keys, by sum(weights[h] * relu(q[h] . key)) over its heads. From ABI 2. */
#ifndef PREFILLKIT_INDEX_TOPK_ABI_H_
#define PREFILLKIT_INDEX_TOPK_ABI_H_

#include "../runtime/abi.h"

typedef struct pk_index_topk_args {
  int64_t size;
  pk_tensor q;         /* [T, H, D], unit stride along D */
  pk_tensor keys;      /* [E, D], like q */
  pk_tensor weights;   /* [T, H] */
  pk_tensor key_range; /* [T, 2]: each query's rows of keys, without the end */
  pk_tensor out;       /* [T, k] int32, unit stride along k: rows in ascending order, then -1s */
} pk_index_topk_args;

PK_API int32_t pk_index_topk_workspace(const pk_index_topk_args* args, const pk_context* context,
                                       int64_t* bytes);
PK_API int32_t pk_index_topk(const pk_index_topk_args* args, const pk_context* context);

#endif
