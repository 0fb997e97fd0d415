/* What the entry points that call several operators need between them.
 *
 * Private, and on Ascend alone: only prefillkit's ACLNN operators call it. */
#ifndef PREFILLKIT_COMPOSITE_ABI_H_
#define PREFILLKIT_COMPOSITE_ABI_H_

#include "../runtime/abi.h"

/* Prepares a pool for an operator, so that every sequence can resume from any slot as it was before
 * the call. A slot that the operator could not read in place is copied to its reader's own. */
typedef struct pk_move_slots_args {
  int64_t size;
  pk_tensor states;        /* [slots, E], unit stride along E: the pool that the operator updates */
  pk_tensor source;        /* like states, and the same tensor or apart from it: the pool to read */
  pk_tensor read_indices;  /* [N] slots of source, which may repeat; a negative one means none */
  pk_tensor write_indices; /* [N] each sequence's own slot of states */
  pk_tensor cu_seqlens;    /* [N + 1]; an empty sequence's slot is left alone */
  int64_t tokens;
  int64_t moves_all; /* non-zero copies every slot that is read, unless it is its reader's own */
  pk_tensor out;     /* [N], int32, contiguous: the read_indices to give the operator */
} pk_move_slots_args;

PK_API int32_t pk_private_move_slots_workspace(const pk_move_slots_args* args,
                                               const pk_context* context, int64_t* bytes);
PK_API int32_t pk_private_move_slots(const pk_move_slots_args* args, const pk_context* context);

#endif
