"""The gated delta rule in plain torch, one token at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..runtime.pytorch.checks import Flags, Indices
from ..runtime.pytorch.plain import compute_dtype, l2norm, per_sequence, sequence_rows, slot_table
from ..runtime.pytorch.snapshots import plain_slots


def gates(
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
) -> tuple[Tensor, Tensor]:
    """The log decay and beta, where they came as raw projections."""
    if A_log is not None:
        g = g.to(compute_dtype(g))
        g = -A_log.to(g.dtype).exp() * softplus(g if dt_bias is None else g + dt_bias.to(g.dtype))
    if use_beta_sigmoid_in_kernel:
        beta = beta.to(compute_dtype(beta)).sigmoid() * (2 if allow_neg_eigval else 1)
    return g, beta


class _Recurrence:
    """One call's tokens, with the batch flattened, and the outputs computed so far."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        scale: float | None,
        normalise: bool,
    ) -> None:
        self.dtype = compute_dtype(v)
        q, k, self.v, g, self.beta = (t.flatten(0, 1).to(self.dtype) for t in (q, k, v, g, beta))
        if normalise:
            q, k = l2norm(q), l2norm(k)
        group = v.shape[2] // q.shape[1]
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        self.q, self.k = scale * q.repeat_interleave(group, 1), k.repeat_interleave(group, 1)
        self.decay = g.exp()
        self.out = self.v.new_zeros(self.v.shape)

    def scan(self, state: Tensor, rows: slice) -> Iterator[int]:
        """Advance `state`, [Hv, K, V], in place. Yields each token's place in the sequence."""
        for t in range(rows.start, rows.stop):
            q, k, v = self.q[t, :, None], self.k[t, :, None], self.v[t, :, None]
            state *= self.decay[t, :, None, None]
            state.addcmul_(k.mT, self.beta[t, :, None, None] * (v - k @ state))
            self.out[t] = (q @ state)[:, 0]
            yield t - rows.start


def _k_first(states: Tensor, state_v_first: bool | None) -> Tensor:
    return states.mT if state_v_first else states


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Indices | None = None,
    state_v_first: bool | None = None,
    state_dtype: torch.dtype = torch.float32,
    states: Tensor | None = None,
    state_indices: Indices | None = None,
    has_initial_state: Flags | None = None,
    pad_slot_id: int = -1,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    read_indices: Indices | None = None,
    snapshot_offsets: Indices | None = None,
    snapshot_indices: Indices | None = None,
    snapshots: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The definition of `prefillkit.ops.chunk_gated_delta_rule`.

    float64 inputs give a float64 final state, unless `state_dtype` is a 16-bit type.
    """
    g, beta = gates(g, beta, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    rule = _Recurrence(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel)
    sequences = sequence_rows(cu_seqlens, *q.shape[:2])
    slots = slot_table(state_indices, len(sequences), pad_slot_id)
    resumes = per_sequence(has_initial_state, False, len(sequences))
    final = rule.v.new_zeros(len(sequences), v.shape[2], q.shape[3], v.shape[3])
    if initial_state is not None:
        final.copy_(_k_first(initial_state, state_v_first))

    sources = slots if read_indices is None else slot_table(read_indices, 0, pad_slot_id)
    saves = plain_slots(snapshot_offsets, snapshot_indices, len(sequences), pad_slot_id)
    snapshots = states if snapshots is None else snapshots

    for rows, (slot,), (source,), resume, saved, state in zip(
        sequences, slots, sources, resumes, saves, final, strict=True
    ):
        if slot is None or rows.start == rows.stop:
            continue
        if states is not None and resume and source is not None:
            state.copy_(_k_first(states[source], state_v_first))
        for t in rule.scan(state, rows):
            for offset, target in saved:
                if snapshots is not None and offset == t + 1:
                    _k_first(snapshots[target], state_v_first).copy_(state)
        if states is not None:
            _k_first(states[slot], state_v_first).copy_(state)

    out = rule.out.view(v.shape).to(v.dtype)
    if states is not None or not output_final_state:
        return out, None
    final_dtype = rule.dtype if state_dtype == torch.float32 else state_dtype
    return out, _k_first(final, state_v_first).to(final_dtype).contiguous()


def gated_delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    *,
    state_v_first: bool,
    state_indices: Indices | None = None,
    cu_seqlens: Indices | None = None,
    num_accepted_tokens: Indices | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    pad_slot_id: int = -1,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
) -> Tensor:
    """The definition of `prefillkit.ops.gated_delta_rule_update`."""
    g, beta = gates(g, beta, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    rule = _Recurrence(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel)
    sequences = sequence_rows(cu_seqlens, *q.shape[:2])
    table = slot_table(state_indices, len(sequences), pad_slot_id)
    accepted = per_sequence(num_accepted_tokens, 1, len(sequences))
    slot_per_token = state_indices is not None and torch.as_tensor(state_indices).ndim == 2
    pool = _k_first(states, state_v_first)

    for rows, slots, a in zip(sequences, table, accepted, strict=True):
        if rows.start == rows.stop or all(slot is None for slot in slots):
            continue
        if (start := slots[a - 1]) is None:
            continue
        state = pool[start].to(rule.dtype, copy=True)
        for t in rule.scan(state, rows):
            if (target := slots[t] if slot_per_token else start) is not None:
                pool[target] = state
    return rule.out.view(v.shape).to(v.dtype)
