// The sparse attention's entry points on the CPU.
#include "../../runtime/cpu/call.h"
#include "../validate.h"

PK_CPU_KERNELS(kSparseAttention, pk_sparse_attention_args)
PK_ENTRY_POINTS(pk_sparse_attention, pk_sparse_attention_args,
                pk::cpu::Call(pk::cpu::kSparseAttention, pk::validated(args), context))
