#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_KERNELS(kScale, pk_scale_args)
PK_ENTRY_POINTS(pk_scale, pk_scale_args,
                pk::cpu::Call(pk::cpu::kScale, pk::validated(args), context))
