// The quantisation's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_ENTRY_POINTS(pk_transpose_quant, pk_transpose_quant_args, kTransposeQuant,
                    pk::validated(args))
