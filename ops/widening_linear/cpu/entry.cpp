// The widening Linear's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_ENTRY_POINTS(pk_private_widening_linear, pk_widening_linear_args, kWideningLinear,
                    pk::validated(args))
