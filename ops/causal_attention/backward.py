"""The causal attention's registered backward operator, and its autograd rule."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime.pytorch import gradients
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register
from . import native, reference

ENTRY = EntryPoint("pk_causal_attention_backward", __file__)
_RESULTS = ("forward_out", "forward_lse")
_allocate = partial(gradients.like_each, native.ROWS)


def _kernel(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    key_valid: Tensor | None,
    window: int,
    indices: Tensor | None,
    prefix_k: Tensor | None,
    prefix_v: Tensor | None,
    forward_out: Tensor,
    forward_lse: Tensor,
) -> list[Tensor]:
    fields = dict(locals())
    outputs = _allocate(**fields)
    fields |= gradients.fields_of(native.ROWS, fields, outputs)
    ENTRY(q.device, rows=(*native.ROWS, "grad_out", "forward_out"), **fields)
    return outputs


causal_attention_backward = register("_causal_attention_backward", _kernel, _allocate)


def _forward(**arguments: Any) -> tuple[Tensor, Tensor]:
    return native.causal_attention(**arguments, page_table=None, keeps_lse=True)


# Callers never see the lse, so its gradient is zero.
def _backward(grad_out: Tensor, grad_lse: Tensor, **arguments: Any) -> list[Tensor]:
    return causal_attention_backward(grad_out, **arguments)


def _in_torch(grad_out: Tensor, grad_lse: Tensor, **arguments: Any) -> list[Tensor]:
    options = {name: value for name, value in arguments.items() if name not in _RESULTS}
    inputs = {name: options.pop(name) for name in native.ROWS if options[name] is not None}
    pull = torch.func.vjp(lambda given: reference.causal_attention(**given, **options), inputs)[1]
    return list(pull(grad_out)[0].values())


causal_attention = gradients.rule(
    "causal_attention", native.ROWS, _forward, _backward, _in_torch, _RESULTS
)
