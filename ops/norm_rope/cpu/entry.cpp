// The norm with rope's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_ENTRY_POINTS(pk_private_norm_rope, pk_norm_rope_args, kNormRope, pk::validated(args))
