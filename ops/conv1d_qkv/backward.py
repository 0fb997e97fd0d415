"""The convolution's registered backward operator, and its autograd rule."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime.library.selection import backend_for
from ..runtime.pytorch import gradients
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register
from . import native
from .plain_backward import conv1d_qkv_gradients

ENTRY = EntryPoint("pk_conv1d_qkv_backward", __file__, "causal_conv1d_qkv_backward")
_INPUTS = ("x", "weight", "bias", "initial_states")
_allocate = partial(gradients.like_each, _INPUTS)


def _kernel(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    x: Tensor,
    weight: Tensor,
    q_dim: int,
    k_dim: int,
    head_dim: int,
    flags: int,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    out_dtype: torch.dtype,
    initial_states: Tensor | None,
) -> list[Tensor]:
    fields = dict(locals())
    outputs = _allocate(**fields)
    if not backend_for(x.device).has(ENTRY.name):
        return gradients.filled(outputs, conv1d_qkv_gradients(**fields))

    del fields["out_dtype"]
    fields |= gradients.fields_of(_INPUTS, fields, outputs)
    ENTRY(x.device, rows=("x", "grad_q", "grad_k", "grad_v"), **fields)
    return outputs


def _forward(x: Tensor, q_dim: int, k_dim: int, **others: Any) -> tuple[Tensor, Tensor, Tensor]:
    # Split inside the rule, or else autograd would copy the three gradients into one buffer.
    packed = native.conv1d_qkv(x=x, q_dim=q_dim, k_dim=k_dim, **others)
    # Detached, because autograd lets nobody write to a view that was made in here.
    q, k, v = (part.detach() for part in native.parts(packed, x, q_dim, k_dim))
    return q, k, v


causal_conv1d_qkv_backward = register("_conv1d_qkv_backward", _kernel, _allocate)
conv1d_qkv = gradients.rule(
    "causal_conv1d_qkv", _INPUTS, _forward, causal_conv1d_qkv_backward, conv1d_qkv_gradients
)
