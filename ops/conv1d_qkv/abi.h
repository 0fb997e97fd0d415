/* Causal convolution, SiLU, Q/K normalisation, packing and cache update in one pass. */
#ifndef PREFILLKIT_CONV1D_QKV_ABI_H_
#define PREFILLKIT_CONV1D_QKV_ABI_H_

#include "../runtime/abi.h"

enum pk_conv1d_flag { PK_CONV1D_SILU = 1, PK_CONV1D_L2NORM = 2 };

typedef struct pk_conv1d_qkv_args {
  int64_t size;
  pk_tensor x;      /* [B, T, D], unit stride along D */
  pk_tensor weight; /* [D, W] */
  pk_tensor bias;   /* [D], optional */
  pk_tensor out;    /* [B * T * D], contiguous: all Q, then all K, then all V */
  int64_t q_dim;    /* a multiple of head_dim, as is k_dim; V is the rest of D */
  int64_t k_dim;
  int64_t head_dim;
  int64_t flags;                 /* pk_conv1d_flag bits */
  pk_tensor cu_seqlens;          /* [N + 1] with B = 1; absent means N = B */
  pk_tensor conv_states;         /* [slots, D, L], optional; left with the last L inputs */
  pk_tensor cache_indices;       /* [N]; absent means slot n for sequence n */
  pk_tensor has_initial_state;   /* [N] */
  int64_t all_have_state;        /* stands in for an absent has_initial_state */
  pk_tensor num_accepted_tokens; /* [N]; selects verification, with the history from column 0 */
  int64_t pad_slot_id;           /* a slot that is padding, as -1 is; zero means none */
  int64_t pad_slot_id_is_set;    /* from ABI 4: non-zero makes a pad_slot_id of zero mean slot 0 */
  /* From ABI 4, on the CPU; Ascend takes read_indices. A slot that a sequence reads may be written
   * only with that sequence's final state. */
  pk_tensor read_indices; /* [N] slots to resume from, which may repeat; absent means its own */
  pk_tensor
      snapshot_offsets; /* [N, C] rising counts of tokens to save the state after; 0 is none */
  pk_tensor snapshot_indices; /* [N, C] their slots in snapshots; absent means slot n * C + c */
  pk_tensor
      snapshots; /* [slots, D, L], with L = W - 1 if there is no pool; absent means the pool */
} pk_conv1d_qkv_args;

PK_API int32_t pk_conv1d_qkv_workspace(const pk_conv1d_qkv_args* args, const pk_context* context,
                                       int64_t* bytes);
PK_API int32_t pk_conv1d_qkv(const pk_conv1d_qkv_args* args, const pk_context* context);

/* From ABI 3: the gradients of a call. The first fields are that call's. Each gradient has any
 * float dtype and any strides. The last four have their tensor's shape, are written, not added to,
 * and are present exactly when their tensor is. */
typedef struct pk_conv1d_qkv_backward_args {
  int64_t size;
  pk_tensor x;
  pk_tensor weight;
  pk_tensor bias;
  int64_t q_dim;
  int64_t k_dim;
  int64_t head_dim;
  int64_t flags;
  pk_tensor cu_seqlens;
  pk_tensor initial_states; /* [N, D, W - 1], optional: the history before that call */
  pk_tensor grad_q;         /* [B, T, q_dim], read */
  pk_tensor grad_k;         /* [B, T, k_dim], read */
  pk_tensor grad_v;         /* [B, T, the rest of D], read */
  pk_tensor grad_x;
  pk_tensor grad_weight;
  pk_tensor grad_bias;
  pk_tensor grad_initial_states;
} pk_conv1d_qkv_backward_args;

PK_API int32_t pk_conv1d_qkv_backward_workspace(const pk_conv1d_qkv_backward_args* args,
                                                const pk_context* context, int64_t* bytes);
PK_API int32_t pk_conv1d_qkv_backward(const pk_conv1d_qkv_backward_args* args,
                                      const pk_context* context);

#endif
