"""The causal attention's registered backward operator, and its autograd rule."""

from functools import partial
from typing import Any

from torch import Tensor

from ..runtime.library.selection import backend_for
from ..runtime.pytorch import gradients
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register
from . import native
from .plain_backward import attention_gradients

ENTRY = EntryPoint("pk_causal_attention_backward", __file__)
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
    if not backend_for(q.device).has(ENTRY.name):
        return gradients.filled(outputs, attention_gradients(**fields))

    fields |= gradients.fields_of(native.ROWS, fields, outputs)
    ENTRY(q.device, rows=(*native.ROWS, "grad_out", "forward_out"), **fields)
    return outputs


causal_attention_backward = register("_causal_attention_backward", _kernel, _allocate)


def _forward(**arguments: Any) -> tuple[Tensor, Tensor]:
    return native.causal_attention(**arguments, page_table=None, int8=False, keeps_lse=True)


causal_attention = gradients.rule(
    "causal_attention",
    native.ROWS,
    _forward,
    causal_attention_backward,
    attention_gradients,
    saved_results=("forward_out", "forward_lse"),
)
