// The indexer's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_KERNELS(kIndexTopk, pk_index_topk_args)
PK_ENTRY_POINTS(pk_index_topk, pk_index_topk_args,
                pk::cpu::Call(pk::cpu::kIndexTopk, pk::validated(args), context))
