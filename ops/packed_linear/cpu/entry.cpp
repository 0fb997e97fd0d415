// The packed Linear's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_ENTRY_POINTS(pk_private_packed_linear, pk_packed_linear_args, kPackedLinear,
                    pk::validated(args))
