// The softmax pooling's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_ENTRY_POINTS(pk_private_softmax_pool, pk_softmax_pool_args, kSoftmaxPool,
                    pk::validated(args))
