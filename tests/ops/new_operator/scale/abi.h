#ifndef PREFILLKIT_SCALE_ABI_H_
#define PREFILLKIT_SCALE_ABI_H_

#include "../runtime/abi.h"

typedef struct pk_scale_args {
  int64_t size;
  pk_tensor x; /* [D] */
  double factor;
  pk_tensor out; /* [D] */
} pk_scale_args;

PK_API int32_t pk_scale_workspace(const pk_scale_args* args, const pk_context* context,
                                  int64_t* bytes);
PK_API int32_t pk_scale(const pk_scale_args* args, const pk_context* context);

#endif
