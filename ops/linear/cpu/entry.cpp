// The entry points of the Linear layers and the experts on the CPU.
#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_ENTRY_POINTS(pk_private_linear, pk_linear_args, kLinear, pk::validated(args))
PK_CPU_ENTRY_POINTS(pk_private_routed_experts, pk_routed_experts_args, kRoutedExperts,
                    pk::validated(args))
PK_CPU_ENTRY_POINTS(pk_private_round_rows, pk_round_rows_args, kRoundRows, pk::validated(args))
