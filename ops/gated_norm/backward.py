"""The gated norm's registered backward operator, and its autograd rule."""

from torch import Tensor

from ..runtime.library.selection import backend_for
from ..runtime.pytorch import gradients
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register
from . import native
from .plain_backward import gated_norm_gradients

ENTRY = EntryPoint("pk_private_gated_norm_backward", __file__)
_INPUTS = ("x", "weight", "gate")


def _allocate(x: Tensor, weight: Tensor | None, gate: Tensor | None) -> list[Tensor]:
    return gradients.like_each(x, weight, gate)


def _kernel(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    gate: Tensor | None,
    eps: float,
    weight_offset: float,
) -> list[Tensor]:
    fields = dict(locals())
    backend, outputs = backend_for(x.device), _allocate(x, weight, gate)
    if not backend.has(ENTRY.name):
        return gradients.filled(outputs, gated_norm_gradients(**fields))

    fields |= gradients.fields_of(_INPUTS, fields, outputs)
    for name in ("x", "gate", "grad_out"):
        if fields[name] is not None:
            fields[name] = native.rows(backend, fields[name])
    for name in {"grad_x", "grad_gate"} & fields.keys():
        fields[name] = fields[name].view(fields["x"].shape)
    ENTRY(backend, x.device, **fields)
    return outputs


gated_norm_backward = register("_gated_norm_backward", _kernel, _allocate)
gated_norm = gradients.rule(
    "gated_norm", _INPUTS, native.gated_norm, gated_norm_backward, gated_norm_gradients
)
