// The hyper-connections' entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_KERNELS(kHyperCollapse, pk_hyper_collapse_args)
PK_ENTRY_POINTS(pk_private_hyper_collapse, pk_hyper_collapse_args,
                pk::cpu::Call(pk::cpu::kHyperCollapse, pk::validated(args), context))

PK_CPU_KERNELS(kHyperExpand, pk_hyper_expand_args)
PK_ENTRY_POINTS(pk_private_hyper_expand, pk_hyper_expand_args,
                pk::cpu::Call(pk::cpu::kHyperExpand, pk::validated(args), context))
