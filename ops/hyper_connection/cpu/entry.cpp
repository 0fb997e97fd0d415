// The hyper-connections' entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_ENTRY_POINTS(pk_private_hyper_collapse, pk_hyper_collapse_args, kHyperCollapse,
                    pk::validated(args))

PK_CPU_ENTRY_POINTS(pk_private_hyper_expand, pk_hyper_expand_args, kHyperExpand,
                    pk::validated(args))
