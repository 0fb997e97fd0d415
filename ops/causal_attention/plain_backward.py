"""The causal attention's gradients in plain torch, for second derivatives and `torch.func`."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.pytorch.plain import without_autocast
from . import reference
from .native import ROWS


def attention_gradients(
    grad_out: Tensor, forward_out: Tensor, forward_lse: Tensor, **call: Any
) -> list[Tensor]:
    """Those of q, k, v and any prefix. It goes through the definition, and so holds T x S."""
    inputs = {name: call.pop(name) for name in ROWS if call[name] is not None}
    pull = torch.func.vjp(lambda given: reference.causal_attention(**given, **call), inputs)[1]
    with without_autocast(grad_out):
        return list(pull(grad_out)[0].values())
