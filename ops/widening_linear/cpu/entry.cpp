// The widening Linear's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_KERNELS(kWideningLinear, pk_widening_linear_args)
PK_ENTRY_POINTS(pk_private_widening_linear, pk_widening_linear_args,
                pk::cpu::Call(pk::cpu::kWideningLinear, pk::validated(args), context))
