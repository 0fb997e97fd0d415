"""The gated norm's registered backward operator, and its autograd rule."""

from functools import partial

from torch import Tensor

from ..runtime.library.selection import backend_for
from ..runtime.pytorch import gradients
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register
from . import native
from .plain_backward import gated_norm_gradients

ENTRY = EntryPoint("pk_private_gated_norm_backward", __file__)
_INPUTS = ("x", "weight", "gate")
_allocate = partial(gradients.like_each, _INPUTS)


def _kernel(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    gate: Tensor | None,
    eps: float,
    weight_offset: float,
    sigmoid: bool,
) -> list[Tensor]:
    fields = dict(locals())
    outputs = _allocate(**fields)
    if not backend_for(x.device).has(ENTRY.name):
        return gradients.filled(outputs, gated_norm_gradients(**fields))

    fields |= gradients.fields_of(_INPUTS, fields, outputs)
    for name in {"x", "gate", "grad_out", "grad_x", "grad_gate"} & fields.keys():
        fields[name] = native.flat(fields[name])
    ENTRY(x.device, rows=("x", "gate", "grad_out"), **fields)
    return outputs


gated_norm_backward = register("_gated_norm_backward", _kernel, _allocate)
gated_norm = gradients.rule(
    "gated_norm", _INPUTS, native.gated_norm, gated_norm_backward, gated_norm_gradients
)
