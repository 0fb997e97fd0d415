"""The gated delta rule: chunked for prefill, in place for decode and verification."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime import checks
from ..runtime.checks import FLOATS, Flags, Indices
from ..runtime.replay import replayed
from . import native

_MAX_HEAD_SIZE = 256
_GATE_DTYPES = (*FLOATS, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2)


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
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule over whole prompts.

    For each token: `S *= exp(g)`, `S += outer(k, beta * (v - k @ S))`, `o = scale * q @ S`.

    Args:
        q, k: [B, T, Hk, K].
        v: [B, T, Hv, V] in q's dtype, where Hv is a multiple of Hk.
        g: [B, T, Hv] log decay, at most 0.
        beta: [B, T, Hv].
        scale: K ** -0.5 by default.
        initial_state: [N, Hv, K, V]; not modified.
        cu_seqlens: [N + 1] bounds of packed sequences, with B = 1. Later rows give zeros.
        state_v_first: whether states are [..., V, K]. Required with `states`.
        state_dtype: the final state's dtype.
        states: a pool [slots, Hv, K, V], updated in place, instead of `initial_state`.
        state_indices: [N] slots. -1 and `pad_slot_id` mark padding, which gives zeros.
        has_initial_state: whether each sequence resumes from its slot. Required with `states`.
        use_gate_in_kernel: g is a raw projection, and the log decay is
            `-exp(A_log) * softplus(g + dt_bias)`.
        A_log, dt_bias: [Hv]. `dt_bias` is optional.
        use_beta_sigmoid_in_kernel: beta is a raw projection, of which the sigmoid is taken.
        allow_neg_eigval: that sigmoid is doubled.

    Returns:
        The output, shaped like v, and the final state. That is None unless it was asked for
        and there is no pool.
    """
    tokens = _checked_tokens(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel)
    gates = _checked_gates(
        v, use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval
    )
    checks.check_bool("output_final_state", output_final_state)
    checks.check_dtype("state_dtype", state_dtype, FLOATS)
    checks.check_int("pad_slot_id", pad_slot_id)
    if states is not None or state_v_first is not None:
        checks.check_bool("state_v_first", state_v_first)
    device, state_shape = q.device, _state_shape(q, v, state_v_first)
    bounds, count = checks.as_sequences(cu_seqlens, q.shape[0], device)
    slots = checks.as_indices("state_indices", state_indices, device, (count,))
    operator: Callable[..., tuple[Tensor, Tensor]] = native.chunk
    if states is None:
        checks.refuse_without("states", state_indices=slots, has_initial_state=has_initial_state)
        if initial_state is not None:
            shape = (count, *state_shape)
            checks.check_tensor("initial_state", initial_state, FLOATS, device, shape)
    elif initial_state is not None:
        raise ValueError("initial_state and states were both given, expected at most one")
    else:
        pool_shape = (count if slots is None else "slots", *state_shape)
        checks.check_pool("states", states, device, pool_shape)
        resumes, all_resume = checks.as_initial_flags(has_initial_state, "states", count, device)
        operator = partial(
            native.chunk_pool,
            states=states,
            state_indices=slots,
            has_initial_state=resumes,
            all_have_state=all_resume,
            pad_slot_id=pad_slot_id,
        )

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
    tokens = _checked_tokens(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel)
    gates = _checked_gates(
        v, use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval
    )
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
    pool_shape = (count if slots is None else "slots", *_state_shape(q, v, state_v_first))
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


def _state_shape(q: Tensor, v: Tensor, v_first: bool | None) -> tuple[int, int, int]:
    heads, key_size, value_size = v.shape[2], q.shape[3], v.shape[3]
    return (heads, value_size, key_size) if v_first else (heads, key_size, value_size)


def _checked_tokens(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None, l2norm: bool
) -> dict[str, Any]:
    """Check the per-token inputs, and return them as the operators take them."""
    checks.check_tensor("q", q, FLOATS, None, ("B", "T", "Hk", "K"))
    device, dtypes, (batch, tokens, key_heads, key_size) = q.device, (q.dtype,), q.shape
    checks.check_tensor("k", k, dtypes, device, (batch, tokens, key_heads, key_size))
    checks.check_tensor("v", v, dtypes, device, (batch, tokens, "Hv", "V"))
    heads = v.shape[2]
    if key_heads == 0 or heads == 0 or heads % key_heads:
        raise ValueError(f"v has {heads} heads, expected a positive multiple of q's {key_heads}")
    for name, size in (("q", key_size), ("v", v.shape[3])):
        if not 1 <= size <= _MAX_HEAD_SIZE:
            raise ValueError(f"{name} has head size {size}, expected 1 to {_MAX_HEAD_SIZE}")
    checks.check_tensor("g", g, _GATE_DTYPES, device, (batch, tokens, heads))
    checks.check_tensor("beta", beta, _GATE_DTYPES, device, (batch, tokens, heads))
    checks.check_bool("use_qk_l2norm_in_kernel", l2norm)
    if scale is None:
        scale = key_size**-0.5
    elif isinstance(scale, bool) or not isinstance(scale, int | float):
        raise TypeError(f"scale is {type(scale).__name__}, expected a number or None")
    return {
        "q": q,
        "k": k,
        "v": v,
        "g": _narrowed(g),
        "beta": _narrowed(beta),
        "scale": float(scale),
        "use_qk_l2norm_in_kernel": l2norm,
    }


def _checked_gates(
    v: Tensor,
    use_gate_in_kernel: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
) -> dict[str, Any]:
    """Check how g and beta are to be computed, and return that as the operators take it."""
    checks.check_bool("use_gate_in_kernel", use_gate_in_kernel)
    checks.check_bool("use_beta_sigmoid_in_kernel", use_beta_sigmoid_in_kernel)
    checks.check_bool("allow_neg_eigval", allow_neg_eigval)
    if not use_gate_in_kernel:
        checks.refuse_without("use_gate_in_kernel=True", A_log=A_log, dt_bias=dt_bias)
    elif A_log is None:
        raise ValueError("use_gate_in_kernel is set, so g and A_log are expected")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval is set, but it needs use_beta_sigmoid_in_kernel=True")
    for name, per_head in (("A_log", A_log), ("dt_bias", dt_bias)):
        if per_head is not None:
            checks.check_tensor(name, per_head, _GATE_DTYPES, v.device, (v.shape[2],))
    return {
        "A_log": None if A_log is None else _narrowed(A_log),
        "dt_bias": None if dt_bias is None else _narrowed(dt_bias),
        "use_beta_sigmoid_in_kernel": use_beta_sigmoid_in_kernel,
        "allow_neg_eigval": allow_neg_eigval,
    }


def _narrowed(gate: Tensor) -> Tensor:
    return gate if gate.dtype in FLOATS else gate.float()
