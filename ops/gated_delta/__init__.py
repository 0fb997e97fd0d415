"""The gated delta rule: chunked for prefill, in place for decode and verification."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime.pytorch import checks, gradients
from ..runtime.pytorch.checks import FLOATS, Flags, Indices
from ..runtime.pytorch.replay import replayed
from ..runtime.pytorch.snapshots import FORWARD_ONLY, checked_snapshots
from . import arguments, backward, native


@replayed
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
    """The gated delta rule over whole prompts.

    For each token: `S *= exp(g)`, `S += outer(k, beta * (v - k @ S))`, `o = scale * q @ S`.
    Without a pool, it is differentiable.

    Args:
        q, k: [B, T, Hk, K].
        v: [B, T, Hv, V] in q's dtype, where Hv is a multiple of Hk.
        g: [B, T, Hv] log decay, at most 0.
        beta: [B, T, Hv].
        scale: K ** -0.5 by default.
        initial_state: [N, Hv, K, V]; not modified.
        cu_seqlens: [N + 1] bounds of packed sequences, with B = 1. Later rows give zeros.
        state_v_first: whether states are [..., V, K]. Required with a pool.
        state_dtype: the final state's dtype.
        states: a pool [slots, Hv, K, V], updated in place, instead of `initial_state`.
        state_indices: [N] slots. -1 and `pad_slot_id` mark padding, which gives zeros.
        has_initial_state: whether each sequence resumes from its slot. Required with `states`.
        use_gate_in_kernel: g is a raw projection, and the log decay is
            `-exp(A_log) * softplus(g + dt_bias)`.
        A_log, dt_bias: [Hv]. `dt_bias` is optional.
        use_beta_sigmoid_in_kernel: beta is a raw projection, of which the sigmoid is taken.
        allow_neg_eigval: that sigmoid is doubled.
        read_indices: [N] slots to resume from, in place of each sequence's own. They may repeat.
        snapshot_offsets: [N] or [N, C] rising counts of a sequence's tokens, after which its
            state is saved too. 0 asks for none.
        snapshot_indices: the slots that those go to. By default, slot `n * C + c` of `snapshots`.
        snapshots: a second pool for them, laid out like the first. By default they go to `states`.

    Returns:
        The output, shaped like v, and the final state. That is None unless it was asked for
        and there is no pool.
    """
    tokens = arguments.checked_tokens(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel)
    gates = arguments.checked_gates(
        v, use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval
    )
    checks.check_bool("output_final_state", output_final_state)
    checks.check_dtype("state_dtype", state_dtype, FLOATS)
    checks.check_int("pad_slot_id", pad_slot_id)
    if states is not None or snapshots is not None or state_v_first is not None:
        checks.check_bool("state_v_first", state_v_first)
    device, state_shape = q.device, arguments.state_shape(q, v, state_v_first)
    bounds, count = checks.as_sequences(cu_seqlens, q.shape[0], device)
    slots = checks.as_indices("state_indices", state_indices, device, (count,))
    given = read_indices, snapshot_offsets, snapshot_indices, snapshots
    forks = checked_snapshots("states", states, state_shape, count, device, *given)
    pool: dict[str, Any] = {"states": states, "state_indices": slots, "pad_slot_id": pad_slot_id}
    resumes, all_resume = None, False
    operator: Callable[..., tuple[Tensor, Tensor]] = native.chunk
    if states is None:
        checks.refuse_without("states", state_indices=slots, has_initial_state=has_initial_state)
        if initial_state is not None:
            shape = (count, *state_shape)
            checks.check_input("initial_state", initial_state, FLOATS, device, shape)
        if gradients.wanted(q, k, v, g, beta, initial_state, A_log, dt_bias):
            group = v.shape[2] // q.shape[2]
            checks.check_most("with gradients, Hv / Hk", group, backward.MOST_GROUP)
            operator = backward.chunk
    elif initial_state is not None:
        raise ValueError("initial_state and states were both given, expected at most one")
    else:
        checks.refuse_gradients(checks.in_place_reason("initial_state"), **tokens, **gates)
        pool_shape = (count if slots is None else "slots", *state_shape)
        checks.check_pool("states", states, device, pool_shape)
        resumes, all_resume = checks.as_initial_flags(has_initial_state, "states", count, device)
    pool |= {"has_initial_state": resumes, "all_have_state": all_resume}
    if forks:
        checks.refuse_gradients(FORWARD_ONLY, **tokens, **gates, initial_state=initial_state)
        operator = partial(native.chunk_snapshots, **pool, **forks)
    elif states is not None:
        operator = partial(native.chunk_pool, **pool)

    wants_final = output_final_state and states is None
    out, final_state = operator(
        **tokens,
        initial_state=initial_state,
        cu_seqlens=bounds,
        state_v_first=bool(state_v_first),
        state_dtype=state_dtype if wants_final else None,
        **gates,
    )
    return out, final_state if wants_final else None


@replayed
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
    """The gated delta rule for a few tokens a sequence, in place on a pool of states.

    The arguments are those of `chunk_gated_delta_rule`, and every sequence resumes from its slot.
    With [N, M] `state_indices`, sequence n starts from slot `[n, num_accepted_tokens[n] - 1]`, and
    its state after token t goes to slot `[n, t]`, so that rejected drafts can be rolled back.
    """
    tokens = arguments.checked_tokens(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel)
    gates = arguments.checked_gates(
        v, use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval
    )
    instead = "initial_state to chunk_gated_delta_rule"
    checks.refuse_gradients(checks.in_place_reason(instead), **tokens, **gates)
    checks.check_bool("state_v_first", state_v_first)
    checks.check_int("pad_slot_id", pad_slot_id)
    device = q.device
    bounds, count = checks.as_sequences(cu_seqlens, q.shape[0], device)
    slots = checks.as_indices("state_indices", state_indices, device, (count,), (count, "M"))
    accepted = checks.as_indices("num_accepted_tokens", num_accepted_tokens, device, (count,))
    if slots is None or slots.ndim == 1:
        checks.refuse_without("[N, M] state_indices", num_accepted_tokens=accepted)
    elif slots.shape[1] == 0:
        raise ValueError("state_indices has 0 columns, expected at least 1")
    pool_shape = (count if slots is None else "slots", *arguments.state_shape(q, v, state_v_first))
    checks.check_pool("states", states, device, pool_shape)
    return native.update(
        **tokens,
        states=states,
        state_v_first=state_v_first,
        state_indices=slots,
        cu_seqlens=bounds,
        num_accepted_tokens=accepted,
        pad_slot_id=pad_slot_id,
        **gates,
    )
