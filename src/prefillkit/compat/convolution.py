"""causal-conv1d's functions."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from ..models import libraries
from ..models.backends import runs_cpu_kernels
from ..models.bounds import bounds_of
from ..ops.conv1d_qkv import backward, native
from ..ops.runtime.pytorch import checks, gradients, indices
from ..ops.runtime.pytorch.checks import FLOATS
from ..ops.runtime.pytorch.registration import register
from ..ops.runtime.pytorch.replay import replayed

_INTEGERS = (torch.int32, torch.int64)


def _check_filter(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
    checks.check_most("the batch size", x.shape[0], checks.MOST_ENTRIES)
    checks.check_most("the number of channels", x.shape[1], native.MOST_CHANNELS)
    checks.check_input("weight", weight, FLOATS, x.device, (x.shape[1], "W"))
    if not 2 <= weight.shape[1] <= 4:
        raise ValueError(f"weight has {weight.shape[1]} taps, expected 2 to 4")
    if bias is not None:
        checks.check_input("bias", bias, FLOATS, x.device, (x.shape[1],))
    if activation not in (None, "silu", "swish"):
        raise ValueError(f'activation is {activation!r}, expected None, "silu" or "swish"')


@replayed
def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activates: bool,
    cu_seqlens: Tensor | None,
    conv_states: Tensor | None,
    cache_indices: Tensor | None,
    initial_states: Tensor | None,
) -> Tensor:
    operator: Callable[..., Tensor] = partial(native.conv1d_qkv, initial_states=initial_states)
    if gradients.wanted(x, weight, bias, initial_states):
        operator = partial(_differentiable, initial_states=initial_states)
    elif conv_states is not None:
        operator = partial(
            native.conv1d_qkv_pool,
            conv_states=conv_states,
            cache_indices=cache_indices,
            has_initial_state=None,
            all_have_state=True,
            history="last",
            num_accepted_tokens=None,
            pad_slot_id=-1,
        )
    return operator(
        x=x,
        weight=weight,
        q_dim=0,
        k_dim=0,
        head_dim=1,
        flags=native.SILU if activates else 0,
        bias=bias,
        cu_seqlens=cu_seqlens,
        out_dtype=x.dtype,
    )


def _differentiable(**arguments: object) -> Tensor:
    # With no channels for q or k, all of them are v's.
    out: Tensor = backward.conv1d_qkv(**arguments)[2]
    return out


def _is_trained_off_cpu(x: Tensor, *others: Tensor | None) -> bool:
    """There our operator's backward pass is plain torch, and torch's own convolution is better."""
    return not runs_cpu_kernels(x) and x.numel() > 0 and gradients.wanted(x, *others)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    *,
    bounds: Tensor | None = None,
    states: Tensor | None = None,
    slots: Tensor | None = None,
    history: Tensor | None = None,
) -> Tensor:
    """The plain convolution of [B, D, T], with channels last in memory only if x has them so.

    `states` are updated in place, and `history` is only read.
    """
    tokens = x.mT if bounds is None else x.mT.flatten(0, 1)[None]
    if _is_trained_off_cpu(x, weight, bias, history):
        out = libraries.convolve(tokens, weight, bias, history, bounds, activation)
    else:
        out = _run(tokens, weight, bias, bool(activation), bounds, states, slots, history)
    out = out.reshape(x.mT.shape)
    return out.contiguous().mT if x.stride(1) == 1 else out.mT.contiguous()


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
    checks.check_input("x", x, FLOATS, None, ("B", "D", "T"))
    _check_filter(x, weight, bias, activation)
    (batch, channels, tokens), past = x.shape, weight.shape[1] - 1
    if not return_final_states:
        final_states_out = None
    shape = (batch, channels, past)
    if initial_states is not None:
        checks.check_input("initial_states", initial_states, FLOATS, x.device, shape)
    if seq_idx is not None:
        if return_final_states:
            raise ValueError("seq_idx was given, so there can be no final states")
        checks.check_tensor("seq_idx", seq_idx, _INTEGERS, x.device, (batch, tokens))
        is_usual = initial_states is None and x.stride(1) == 1
        if (
            is_usual
            and _is_trained_off_cpu(x, weight, bias)
            and (library := libraries.convolution_of(x.mT, weight, bias))
        ):
            found: Tensor = library(
                x, weight, bias, seq_idx.int().contiguous(), activation=activation
            )
            return found
        return _convolve_packed(x, weight, bias, activation, seq_idx, initial_states)

    if final_states_out is not None:
        # torch writes it, so it may be in a graph.
        with torch.no_grad():
            checks.check_pool("final_states_out", final_states_out, x.device, shape)
    # A copy, which the kernel may update, and which outlasts a write to `final_states_out`.
    states = None if initial_states is None else initial_states.clone()
    if gradients.wanted(x, weight, bias, initial_states):
        out = _convolve(x, weight, bias, activation, history=states)
        states = _last_columns(x, states, past) if return_final_states else None
    else:
        if states is None and return_final_states:
            states = x.new_zeros(batch, past, channels).mT
        out = _convolve(x, weight, bias, activation, states=states)
    if states is None or not return_final_states:
        return out
    return out, states.to(x.dtype) if final_states_out is None else final_states_out.copy_(states)


def _last_columns(x: Tensor, history: Tensor | None, count: int) -> Tensor:
    last = x[..., -count:]
    whole = pad(last, (count, 0)) if history is None else torch.cat([history, last], dim=2)
    return whole[..., -count:].mT.contiguous().mT


def _convolve_packed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    seq_idx: Tensor,
    initial_states: Tensor | None,
) -> Tensor:
    """A token reads those in its window that have its number. A negative one gives zeros."""
    out = _convolve(x, weight, bias, activation, bounds=bounds_of(seq_idx))
    # That took each run of one number alone. A few tokens also read the initial states, which
    # count as the first token's, or an earlier run of their number. Those are done again.
    width, tokens = weight.shape[1], seq_idx.shape[1]
    if tokens:
        before = seq_idx[:, :1] if initial_states is not None else seq_idx.new_full((len(x), 1), -1)
        numbers = torch.cat([before.expand(-1, width - 1), seq_idx], dim=1).unfold(1, width, 1)
        reads = numbers == seq_idx[..., None]
        places = torch.arange(1 - width, tokens, device=x.device).unfold(0, width, 1)
        again = (reads[..., :-1] & ~reads[..., 1:]).any(2) | (reads & (places < 0)).any(2)
        row, token = (again & (seq_idx >= 0)).nonzero(as_tuple=True)
        columns = places[token]
        windows = x[row[:, None], :, columns.clamp_min(0)].float()
        if initial_states is not None:
            stored = initial_states[row[:, None], :, columns.clamp_max(-1)]
            windows = torch.where(columns[..., None] < 0, stored, windows)
        sums = (torch.where(reads[row, token, :, None], windows, 0) * weight.T).sum(1)
        sums = sums if bias is None else sums + bias
        out[row, :, token] = (silu(sums) if activation else sums).to(x.dtype)
    return out.masked_fill_(seq_idx[:, None] < 0, 0)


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
    checks.check_input("x", x, FLOATS, None, ("B", "D"), ("B", "D", "T"))
    _check_filter(x, weight, bias, activation)
    reason = checks.in_place_reason("initial_states to causal_conv1d_fn")
    checks.refuse_gradients(reason, x=x, weight=weight, bias=bias)
    batch, channels = x.shape[:2]
    slots = checks.as_indices("conv_state_indices", conv_state_indices, x.device, (batch,))
    pool_shape = (batch if slots is None else "slots", channels, "L")
    checks.check_pool("conv_state", conv_state, x.device, pool_shape)
    if conv_state.shape[2] < weight.shape[1] - 1:
        raise ValueError(f"conv_state has {conv_state.shape[2]} columns, expected at least W - 1")
    steps = x if x.ndim == 3 else x[..., None]
    if cache_seqlens is None:
        out = _convolve(steps, weight, bias, activation, states=conv_state, slots=slots)
    else:
        seen = checks.as_indices("cache_seqlens", cache_seqlens, x.device, (batch,))
        assert seen is not None
        out = _convolve_on_ring(steps, weight, bias, activation, conv_state, slots, seen)
    return out if x.ndim == 3 else out[..., 0]


def _check_slots(slots: Tensor, pool_size: int) -> Tensor:
    indices.check_slots("conv_state_indices", slots, pool_size, -1)
    return slots.clone()


# An operator, so that a compiled graph checks them too.
_checked_slots = register("_checked_slots", _check_slots, lambda slots: slots.clone())


def _convolve_on_ring(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    rings: Tensor,
    slots: Tensor | None,
    seen: Tensor,
) -> Tensor:
    """A sequence's token number n is in column n % L of its slot."""
    (batch, _, tokens), columns, past = x.shape, rings.shape[2], weight.shape[1] - 1
    rows = torch.arange(batch, device=x.device)
    if slots is None:
        slots, live = rows, rows
    else:
        slots = _checked_slots(slots, len(rings)).to(x.device)
        live = ((slots >= 0) & (slots < len(rings))).nonzero()[:, 0]
    slot, seen = slots[live, None], seen.to(x.device)[live, None]
    history = rings[slot, :, (seen + torch.arange(-past, 0, device=x.device)) % columns].mT
    # The kernel gives zeros for the rows that are left as padding.
    places = torch.full_like(rows, -1).index_copy_(0, live, rows[: len(live)])
    out = _convolve(x, weight, bias, activation, states=history, slots=places)
    kept = torch.arange(max(tokens - columns, 0), tokens, device=x.device)
    rings[slot, :, (seen + kept) % columns] = x[live[:, None], :, kept].to(rings.dtype)
    return out
