// The gated norm's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_ENTRY_POINTS(pk_private_gated_norm, pk_gated_norm_args, kGatedNorm, pk::validated(args))

PK_CPU_ENTRY_POINTS(pk_private_gated_norm_backward, pk_gated_norm_backward_args, kGatedNormBackward,
                    pk::validated(args))
