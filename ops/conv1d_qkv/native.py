"""The registered operator `prefillkit::_conv1d_qkv`, and its call into the C ABI."""

import ctypes
from collections.abc import Callable
from ctypes import c_int64

import torch
from torch import Tensor

from ..runtime import indices
from ..runtime.abi import TensorView, view_of
from ..runtime.registry import register
from ..runtime.selection import backend_for

SILU = 1
L2NORM = 2


class Conv1dQkvArgs(ctypes.Structure):
    _fields_ = (
        ("size", c_int64),
        ("x", TensorView),
        ("weight", TensorView),
        ("bias", TensorView),
        ("out", TensorView),
        ("q_dim", c_int64),
        ("k_dim", c_int64),
        ("head_dim", c_int64),
        ("flags", c_int64),
        ("cu_seqlens", TensorView),
        ("conv_states", TensorView),
        ("cache_indices", TensorView),
        ("has_initial_state", TensorView),
        ("all_have_state", c_int64),
        ("num_accepted_tokens", TensorView),
        ("pad_slot_id", c_int64),
    )


def _check_verification(
    lengths: list[int], accepted: list[int], live: list[bool], columns: int, width: int
) -> None:
    for n, length in enumerate(lengths):
        if length and live[n]:
            indices.check_accepted(n, accepted[n], columns - width + 2)
            if columns < width - 2 + length:
                raise ValueError(
                    f"conv_states has {columns} columns, expected at least {width - 2 + length} "
                    f"to verify the {length} tokens of sequence {n}"
                )


def _allocate(x: Tensor, out_dtype: torch.dtype, *_: object) -> Tensor:
    return x.new_empty(x.numel(), dtype=out_dtype)


def _kernel(
    x: Tensor,
    out_dtype: torch.dtype,
    weight: Tensor,
    bias: Tensor | None,
    q_dim: int,
    k_dim: int,
    head_dim: int,
    flags: int,
    cu_seqlens: Tensor | None,
    conv_states: Tensor | None,
    cache_indices: Tensor | None,
    has_initial_state: Tensor | None,
    all_have_state: bool,
    history_first: bool,
    accepted: Tensor | None,
    pad_slot_id: int,
) -> Tensor:
    device, width = x.device, weight.shape[1]
    backend = backend_for(device)
    lengths = indices.checked_lengths(cu_seqlens, x.shape[0], x.shape[1])
    if conv_states is not None:
        live = [True] * len(lengths or ())
        if cache_indices is not None and indices.visible(cache_indices):
            slots = cache_indices.tolist()
            indices.check_slots("cache_indices", slots, conv_states.shape[0], pad_slot_id)
            live = [not indices.is_padding(slot, pad_slot_id) for slot in slots]
        if accepted is not None:
            if lengths is not None and indices.visible(accepted) and indices.visible(cache_indices):
                _check_verification(lengths, accepted.tolist(), live, conv_states.shape[2], width)
        elif history_first:
            conv_states = conv_states.narrow(2, 0, width - 1)

    x, out = backend.readable(x), _allocate(x, out_dtype)
    cu_seqlens, cache_indices, has_initial_state, accepted = indices.on_device(
        device, cu_seqlens, cache_indices, has_initial_state, accepted
    )
    args = Conv1dQkvArgs(
        size=ctypes.sizeof(Conv1dQkvArgs),
        x=view_of(x),
        weight=view_of(weight),
        bias=view_of(bias),
        out=view_of(out),
        q_dim=q_dim,
        k_dim=k_dim,
        head_dim=head_dim,
        flags=flags,
        cu_seqlens=view_of(cu_seqlens),
        conv_states=view_of(conv_states),
        cache_indices=view_of(cache_indices),
        has_initial_state=view_of(has_initial_state),
        all_have_state=all_have_state,
        num_accepted_tokens=view_of(accepted),
        pad_slot_id=pad_slot_id,
    )
    backend.run("pk_conv1d_qkv", args, device)
    return out


_SCHEMA = (
    "(Tensor x, ScalarType out_dtype, Tensor weight, Tensor? bias, SymInt q_dim, SymInt k_dim, "
    "SymInt head_dim, int flags, Tensor? cu_seqlens, Tensor(a!)? conv_states, "
    "Tensor? cache_indices, Tensor? has_initial_state, bool all_have_state, bool history_first, "
    "Tensor? accepted, SymInt pad_slot_id) -> Tensor"
)
register("_conv1d_qkv" + _SCHEMA, _kernel, _allocate)
register("_conv1d_qkv_stateless" + _SCHEMA.replace("(a!)", ""), _kernel, _allocate)
conv1d_qkv = torch.ops.prefillkit._conv1d_qkv.default
_stateless = torch.ops.prefillkit._conv1d_qkv_stateless.default


def operator_for(conv_states: Tensor | None) -> Callable[..., Tensor]:
    """Inductor crashes on an operator with one result whose only written argument is None."""
    operator: Callable[..., Tensor] = _stateless if conv_states is None else conv1d_qkv
    return operator
