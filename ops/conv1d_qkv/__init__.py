"""Qwen3.5's convolution, SiLU, Q/K normalisation, packing and cache update in one pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from ..runtime.pytorch import checks, gradients
from ..runtime.pytorch.checks import FLOATS, Flags, Indices
from ..runtime.pytorch.replay import replayed
from ..runtime.pytorch.snapshots import FORWARD_ONLY, checked_snapshots
from . import backward, native


@replayed
def causal_conv1d_qkv(
    x: Tensor,
    weight: Tensor,
    *,
    q_dim: int,
    k_dim: int,
    v_dim: int,
    head_dim: int = 128,
    bias: Tensor | None = None,
    cu_seqlens: Indices | None = None,
    conv_states: Tensor | None = None,
    cache_indices: Indices | None = None,
    has_initial_state: Flags | None = None,
    history: Literal["last", "first"] | None = None,
    num_accepted_tokens: Indices | None = None,
    pad_slot_id: int = -1,
    out_dtype: torch.dtype | None = None,
    initial_states: Tensor | None = None,
    read_indices: Indices | None = None,
    snapshot_offsets: Indices | None = None,
    snapshot_indices: Indices | None = None,
    snapshots: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Depthwise causal convolution and SiLU, then L2 normalisation of each Q and K head.

    Without `conv_states`, it is differentiable.

    Args:
        x: [T, D] or [B, T, D], where D = q_dim + k_dim + v_dim.
        weight: [D, W] or [D, 1, W], with W from 2 to 4.
        bias: [D].
        cu_seqlens: [N + 1] bounds of packed sequences. Rows past the last give zeros.
        conv_states: [slots, D, L] past inputs with L >= W - 1, updated in place.
        cache_indices: [N] slots. -1 and `pad_slot_id` mark padding, which gives zeros.
        has_initial_state: whether each sequence resumes from its slot. Required with a cache.
        history: where a cache wider than W - 1 keeps its history: "last" as in transformers,
            or "first" as in vLLM.
        num_accepted_tokens: [N] tokens accepted in the previous step, to verify drafts.
        out_dtype: the outputs' dtype; x's by default.
        initial_states: [N, D, W - 1] past inputs that are only read, instead of `conv_states`.
        read_indices: [N] slots to resume from, in place of each sequence's own. They may repeat.
        snapshot_offsets: [N] or [N, C] rising counts of a sequence's tokens, after which its
            state is saved too. 0 asks for none.
        snapshot_indices: the slots that those go to. By default, slot `n * C + c` of `snapshots`.
        snapshots: [slots, D, L], a second pool for them; L is W - 1 without `conv_states`.
            By default they go to `conv_states`.

    Returns:
        q, k and v, each a contiguous [..., T, heads, head_dim] view of one buffer.
    """
    checks.check_int("head_dim", head_dim, 1)
    checks.check_most("head_dim", head_dim, native.MOST_CHANNELS)
    for name, size in (("q_dim", q_dim), ("k_dim", k_dim), ("v_dim", v_dim)):
        checks.check_int(name, size, 0)
        if size % head_dim:
            raise ValueError(f"{name} is {size}, expected a multiple of head_dim = {head_dim}")
    checks.check_input("x", x, FLOATS, None, ("T", "D"), ("B", "T", "D"))
    device, channels = x.device, q_dim + k_dim + v_dim
    if x.shape[-1] != channels:
        raise ValueError(
            f"x has {x.shape[-1]} channels, expected q_dim + k_dim + v_dim = {channels}"
        )
    checks.check_most("the number of channels", channels, native.MOST_CHANNELS)
    checks.check_input("weight", weight, FLOATS, device, (channels, "W"), (channels, 1, "W"))
    width = weight.shape[-1]
    if not 2 <= width <= 4:
        raise ValueError(f"weight has {width} taps, expected 2 to 4")
    if bias is not None:
        checks.check_input("bias", bias, FLOATS, device, (channels,))
    out_dtype = x.dtype if out_dtype is None else out_dtype
    checks.check_dtype("out_dtype", out_dtype, FLOATS)
    checks.check_int("pad_slot_id", pad_slot_id)
    if history not in (None, "last", "first"):
        raise ValueError(f'history is {history!r}, expected "last" or "first"')

    batched = x if x.ndim == 3 else x.unsqueeze(0)
    bounds, count = checks.as_sequences(cu_seqlens, batched.shape[0], device)
    slots = checks.as_indices("cache_indices", cache_indices, device, (count,))
    accepted = checks.as_indices("num_accepted_tokens", num_accepted_tokens, device, (count,))
    resumes, all_resume, columns = None, False, width - 1
    if conv_states is None:
        checks.refuse_without(
            "conv_states",
            cache_indices=slots,
            has_initial_state=None if has_initial_state is False else has_initial_state,
            num_accepted_tokens=accepted,
        )
        if initial_states is not None:
            shape = (count, channels, width - 1)
            checks.check_input("initial_states", initial_states, FLOATS, device, shape)
    elif initial_states is not None:
        raise ValueError("initial_states and conv_states were both given, expected at most one")
    else:
        reason = checks.in_place_reason("initial_states")
        checks.refuse_gradients(reason, x=x, weight=weight, bias=bias)
        pool_shape = (count if slots is None else "slots", channels, "L")
        checks.check_pool("conv_states", conv_states, device, pool_shape)
        columns = conv_states.shape[2]
        _check_history(columns, width, history, verifying=accepted is not None)
        resumes, all_resume = checks.as_initial_flags(
            has_initial_state, "conv_states", count, device
        )

    pool: dict[str, Any] = {
        "conv_states": conv_states,
        "cache_indices": slots,
        "has_initial_state": resumes,
        "all_have_state": all_resume,
        "history": history,
        "num_accepted_tokens": accepted,
        "pad_slot_id": pad_slot_id,
    }
    given = read_indices, snapshot_offsets, snapshot_indices, snapshots
    forks = checked_snapshots(
        "conv_states", conv_states, (channels, columns), count, device, *given
    )
    operator: Callable[..., Tensor]
    if forks:
        checks.refuse_gradients(
            FORWARD_ONLY, x=x, weight=weight, bias=bias, initial_states=initial_states
        )
        operator = partial(
            native.conv1d_qkv_snapshots, **pool, **forks, initial_states=initial_states
        )
    elif conv_states is not None:
        operator = partial(native.conv1d_qkv_pool, **pool)
    else:
        operator = partial(native.conv1d_qkv, initial_states=initial_states)

    arguments = {
        "x": batched,
        "weight": weight if weight.ndim == 2 else weight.squeeze(1),
        "q_dim": q_dim,
        "k_dim": k_dim,
        "head_dim": head_dim,
        "flags": native.SILU | native.L2NORM,
        "bias": bias,
        "cu_seqlens": bounds,
        "out_dtype": out_dtype,
    }
    if gradients.wanted(x, weight, bias, initial_states):
        q, k, v = backward.conv1d_qkv(**arguments, initial_states=initial_states)
    else:
        q, k, v = native.parts(operator(**arguments), batched, q_dim, k_dim)
    lead = x.shape[:-1]
    return (
        q.view(*lead, q_dim // head_dim, head_dim),
        k.view(*lead, k_dim // head_dim, head_dim),
        v.view(*lead, v_dim // head_dim, head_dim),
    )


def _check_history(columns: int, width: int, history: str | None, *, verifying: bool) -> None:
    if columns < width - 1:
        raise ValueError(
            f"conv_states has {columns} columns, expected at least W - 1 = {width - 1}"
        )
    if columns > width - 1 and history is None:
        raise ValueError(
            f"conv_states has {columns} columns for {width} taps and history is None; "
            'expected history="last" (transformers) or history="first" (vLLM, xLLM)'
        )
    if verifying and history != "first":
        raise ValueError(f'history is {history!r}, expected "first" with num_accepted_tokens')
