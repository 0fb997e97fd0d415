/* The gated delta rule: chunked for prefill, token by token for decode and verification. */
#ifndef PREFILLKIT_GATED_DELTA_ABI_H_
#define PREFILLKIT_GATED_DELTA_ABI_H_

#include "../runtime/abi.h"

/* States are always described as [.., Hv, K, V]. For a V-first layout, swap the last two strides.
 */
typedef struct pk_gated_delta_args {
  int64_t size;
  pk_tensor q;                   /* [B, T, Hk, K], unit stride along K */
  pk_tensor k;                   /* like q */
  pk_tensor v;                   /* [B, T, Hv, V], unit stride along V, q's dtype */
  pk_tensor g;                   /* [B, T, Hv] */
  pk_tensor beta;                /* [B, T, Hv] */
  pk_tensor out;                 /* [B, T, Hv, V], contiguous, q's dtype */
  double scale;                  /* zero means K^-0.5 */
  int64_t l2norm;                /* non-zero normalises q and k first */
  pk_tensor cu_seqlens;          /* [N + 1] with B = 1; absent means N = B */
  pk_tensor initial_state;       /* [N, Hv, K, V], optional; chunked only */
  pk_tensor final_state;         /* [N, Hv, K, V], optional; chunked only */
  pk_tensor states;              /* [slots, Hv, K, V], instead of those two; the update needs it */
  pk_tensor state_indices;       /* [N, M]; absent means slot n for sequence n */
  pk_tensor has_initial_state;   /* [N]; chunked only, as the update always resumes */
  int64_t all_have_state;        /* stands in for an absent has_initial_state */
  int64_t slot_per_token;        /* update only: token t's state goes to slot [n, t]; else M = 1 */
  pk_tensor num_accepted_tokens; /* [N], with slot_per_token; absent means 1 */
  int64_t pad_slot_id;           /* a slot that is padding, as -1 is; zero means none */
  /* g and beta may be raw projections. */
  pk_tensor A_log;   /* [Hv], optional; the log decay is then -exp(A_log) * softplus(g + dt_bias) */
  pk_tensor dt_bias; /* [Hv], optional, with A_log */
  int64_t use_beta_sigmoid_in_kernel; /* non-zero takes the sigmoid of beta */
  int64_t allow_neg_eigval;           /* non-zero doubles that sigmoid */
  /* From ABI 4. */
  int64_t pad_slot_id_is_set; /* non-zero makes a pad_slot_id of zero mean slot 0 */
  int64_t scale_is_set;       /* non-zero makes a scale of zero mean 0 */
  /* From ABI 4; chunked only, and on the CPU; Ascend takes read_indices. A slot that a sequence
   * reads may be written only with that sequence's final state. */
  pk_tensor read_indices; /* [N] slots to resume from, which may repeat; absent means its own */
  pk_tensor
      snapshot_offsets; /* [N, C] rising counts of tokens to save the state after; 0 is none */
  pk_tensor snapshot_indices; /* [N, C] their slots in snapshots; absent means slot n * C + c */
  pk_tensor snapshots;        /* [slots, Hv, K, V]; absent means states */
} pk_gated_delta_args;

PK_API int32_t pk_gated_delta_chunk_workspace(const pk_gated_delta_args* args,
                                              const pk_context* context, int64_t* bytes);
PK_API int32_t pk_gated_delta_chunk(const pk_gated_delta_args* args, const pk_context* context);

PK_API int32_t pk_gated_delta_update_workspace(const pk_gated_delta_args* args,
                                               const pk_context* context, int64_t* bytes);
PK_API int32_t pk_gated_delta_update(const pk_gated_delta_args* args, const pk_context* context);

/* From ABI 3: the gradients of a chunked call without a pool. The first fields are that call's.
 * Each gradient has its tensor's shape, any float dtype and any strides. It is written, not added
 * to, and is present exactly when its tensor is. */
typedef struct pk_gated_delta_backward_args {
  int64_t size;
  pk_tensor q;
  pk_tensor k;
  pk_tensor v;
  pk_tensor g;
  pk_tensor beta;
  double scale;
  int64_t l2norm;
  pk_tensor cu_seqlens;
  pk_tensor initial_state;
  pk_tensor A_log;
  pk_tensor dt_bias;
  int64_t use_beta_sigmoid_in_kernel;
  int64_t allow_neg_eigval;
  pk_tensor grad_out;         /* read */
  pk_tensor grad_final_state; /* read; absent means zeros */
  pk_tensor grad_q;
  pk_tensor grad_k;
  pk_tensor grad_v;
  pk_tensor grad_g;
  pk_tensor grad_beta;
  pk_tensor grad_initial_state;
  pk_tensor grad_A_log;
  pk_tensor grad_dt_bias;
  int64_t scale_is_set; /* from ABI 4: non-zero makes a scale of zero mean 0 */
} pk_gated_delta_backward_args;

PK_API int32_t pk_gated_delta_backward_workspace(const pk_gated_delta_backward_args* args,
                                                 const pk_context* context, int64_t* bytes);
PK_API int32_t pk_gated_delta_backward(const pk_gated_delta_backward_args* args,
                                       const pk_context* context);

#endif
