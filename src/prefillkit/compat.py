"""Drop-in functions for code written against causal-conv1d or flash-linear-attention.

They are forward-only. An option that the kernels lack is refused, never ignored.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .models.packing import bounds_of
from .ops import chunk_gated_delta_rule, gated_delta_rule_update
from .ops.conv1d_qkv import native
from .ops.runtime import checks
from .ops.runtime.checks import FLOATS

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
]

#: From this many tokens a sequence, the chunked kernel is the faster one.
_CHUNKED_FROM = 8


def _refuse(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"{name} was given, but prefillkit's kernels do not support it")


def _check_filter(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
    checks.check_tensor("weight", weight, FLOATS, x.device, (x.shape[1], "W"))
    if not 2 <= weight.shape[1] <= 4:
        raise ValueError(f"weight has {weight.shape[1]} taps, expected 2 to 4")
    if bias is not None:
        checks.check_tensor("bias", bias, FLOATS, x.device, (x.shape[1],))
    if activation not in (None, "silu", "swish"):
        raise ValueError(f'activation is {activation!r}, expected None, "silu" or "swish"')


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    *,
    bounds: Tensor | None = None,
    states: Tensor | None = None,
    slots: Tensor | None = None,
    resume: bool = False,
) -> Tensor:
    """The plain convolution of [B, D, T], with channels last in memory only if x has them so."""
    tokens = x.mT
    operator: Callable[..., Tensor] = native.conv1d_qkv
    if states is not None:
        operator = partial(
            native.conv1d_qkv_pool,
            conv_states=states,
            cache_indices=slots,
            has_initial_state=None,
            all_have_state=resume,
            history="last",
            num_accepted_tokens=None,
            pad_slot_id=-1,
        )
    flat = operator(
        x=tokens if bounds is None else tokens.flatten(0, 1)[None],
        weight=weight,
        q_dim=0,
        k_dim=0,
        head_dim=1,
        flags=native.SILU if activation else 0,
        bias=bias,
        cu_seqlens=bounds,
        out_dtype=x.dtype,
    )
    out = flat.view(tokens.shape).mT
    return out if x.stride(1) == 1 else out.contiguous()


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """causal-conv1d's function of this name. x is [B, D, T], and states are [B, D, W - 1]."""
    checks.check_tensor("x", x, FLOATS, None, ("B", "D", "T"))
    _check_filter(x, weight, bias, activation)
    (batch, channels, tokens), past = x.shape, weight.shape[1] - 1
    if not return_final_states:
        checks.refuse_without("return_final_states=True", final_states_out=final_states_out)
    if seq_idx is not None:
        if initial_states is not None or return_final_states:
            raise ValueError("seq_idx was given, so there can be no initial or final states")
        checks.check_tensor(
            "seq_idx", seq_idx, (torch.int32, torch.int64), x.device, (batch, tokens)
        )
        out = _convolve(x, weight, bias, activation, bounds=bounds_of(seq_idx))
        return out.masked_fill_(seq_idx[:, None] < 0, 0)

    shape = (batch, channels, past)
    if final_states_out is not None:
        checks.check_pool("final_states_out", final_states_out, x.device, shape)
    states = None
    if initial_states is not None:
        checks.check_tensor("initial_states", initial_states, FLOATS, x.device, shape)
        states = initial_states.clone()
    elif return_final_states:
        states = x.new_zeros(batch, past, channels).mT
    out = _convolve(x, weight, bias, activation, states=states, resume=states is not None)
    if states is None or not return_final_states:
        return out
    return out, states.to(x.dtype) if final_states_out is None else final_states_out.copy_(states)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """causal-conv1d's function of this name. x is [B, D] or [B, D, T]; `conv_state` is updated."""
    _refuse(cache_seqlens=cache_seqlens)
    checks.check_tensor("x", x, FLOATS, None, ("B", "D"), ("B", "D", "T"))
    _check_filter(x, weight, bias, activation)
    batch, channels = x.shape[:2]
    slots = checks.as_indices("conv_state_indices", conv_state_indices, x.device, (batch,))
    pool_shape = (batch if slots is None else "slots", channels, "L")
    checks.check_pool("conv_state", conv_state, x.device, pool_shape)
    if conv_state.shape[2] < weight.shape[1] - 1:
        raise ValueError(f"conv_state has {conv_state.shape[2]} columns, expected at least W - 1")
    steps = x if x.ndim == 3 else x[..., None]
    out = _convolve(steps, weight, bias, activation, states=conv_state, slots=slots, resume=True)
    return out if x.ndim == 3 else out[..., 0]


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """flash-linear-attention's function of this name. `initial_state` is not modified."""
    _refuse(gk=gk, gv=gv)
    checks.check_tensor("q", q, FLOATS, None, ("B", "T", "Hk", "K"))
    checks.check_tensor("v", v, FLOATS, q.device, ("B", "T", "Hv", "V"))
    if not use_gate_in_kernel:
        checks.refuse_without("use_gate_in_kernel=True", A_log=A_log, dt_bias=dt_bias)
    elif g is None or A_log is None:
        raise ValueError("use_gate_in_kernel is set, so g and A_log are expected")
    else:
        g = -A_log.float().exp() * softplus(g.float() if dt_bias is None else g.float() + dt_bias)
    if g is None:
        g = v.new_zeros(v.shape[:3], dtype=torch.float32)
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    if use_beta_sigmoid_in_kernel:
        beta = beta.float().sigmoid() * (2 if allow_neg_eigval else 1)
    elif allow_neg_eigval:
        raise ValueError("allow_neg_eigval is set, but it needs use_beta_sigmoid_in_kernel=True")

    bounds, count = checks.as_sequences(cu_seqlens, q.shape[0], q.device)
    sizes = (v.shape[3], q.shape[3]) if state_v_first else (q.shape[3], v.shape[3])
    shape = (count, v.shape[2], *sizes)
    if initial_state is None:
        states = v.new_zeros(shape, dtype=torch.float32)
    else:
        checks.check_tensor("initial_state", initial_state, FLOATS, q.device, shape)
        states = initial_state.to(torch.float32, copy=True)
    options: dict[str, Any] = {
        "states": states,
        "state_v_first": state_v_first,
        "cu_seqlens": bounds,
        "scale": scale,
        "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel,
    }
    if q.shape[0] * q.shape[1] >= _CHUNKED_FROM * count:
        out, _ = chunk_gated_delta_rule(q, k, v, g, beta, has_initial_state=True, **options)
    else:
        out = gated_delta_rule_update(q, k, v, g, beta, **options)
    return out, states if output_final_state else None
