// The quantisation's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_KERNELS(kTransposeQuant, pk_transpose_quant_args)
PK_ENTRY_POINTS(pk_transpose_quant, pk_transpose_quant_args,
                pk::cpu::Call(pk::cpu::kTransposeQuant, pk::validated(args), context))
