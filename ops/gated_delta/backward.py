"""The chunked rule's registered backward operator, and its autograd rule."""

from functools import partial

import torch
from torch import Tensor

from ..runtime.library.selection import backend_for
from ..runtime.pytorch import gradients
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register
from . import native
from .plain_backward import chunk_gradients

ENTRY = EntryPoint("pk_gated_delta_backward", __file__, "chunk_gated_delta_rule_backward")
MOST_GROUP = 256
_INPUTS = ("q", "k", "v", "g", "beta", "initial_state", "A_log", "dt_bias")
_allocate = partial(gradients.like_each, _INPUTS)


def _kernel(
    grad_out: Tensor,
    grad_final_state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    initial_state: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: Tensor | None,
    state_v_first: bool,
    state_dtype: torch.dtype | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
) -> list[Tensor]:
    fields = dict(locals())
    outputs = _allocate(**fields)
    if not backend_for(q.device).has(ENTRY.name):
        return gradients.filled(outputs, chunk_gradients(**fields))

    fields |= gradients.fields_of(_INPUTS, fields, outputs)
    if fields.pop("state_dtype") is None:
        del fields["grad_final_state"]
    if fields.pop("state_v_first"):
        for name in ("initial_state", "grad_initial_state", "grad_final_state"):
            if fields.get(name) is not None:
                fields[name] = fields[name].mT
    fields["l2norm"] = fields.pop("use_qk_l2norm_in_kernel")
    ENTRY(q.device, rows=("q", "k", "v", "grad_out"), **fields)
    return outputs


chunk_gated_delta_rule_backward = register("_gated_delta_backward", _kernel, _allocate)
chunk = gradients.rule(
    "chunk_gated_delta_rule",
    _INPUTS,
    native.chunk,
    chunk_gated_delta_rule_backward,
    chunk_gradients,
)
