"""The convolution's registered backward operator, and its autograd rule."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.library.selection import backend_for
from ..runtime.pytorch import gradients, indices
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register
from . import native
from .plain_backward import conv1d_qkv_gradients

ENTRY = EntryPoint("pk_conv1d_qkv_backward", __file__, "causal_conv1d_qkv_backward")
_INPUTS = ("x", "weight", "bias", "initial_states")


def _allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, initial_states: Tensor | None
) -> list[Tensor]:
    return gradients.like_each(x, weight, bias, initial_states)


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
    backend, outputs = backend_for(x.device), _allocate(x, weight, bias, initial_states)
    if not backend.has(ENTRY.name):
        return gradients.filled(outputs, conv1d_qkv_gradients(**fields))

    del fields["out_dtype"]
    for name in ("x", "grad_q", "grad_k", "grad_v"):
        fields[name] = backend.readable(fields[name])
    fields["cu_seqlens"] = indices.on_device(cu_seqlens, x.device)
    ENTRY(backend, x.device, **fields, **gradients.fields_of(_INPUTS, fields, outputs))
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
