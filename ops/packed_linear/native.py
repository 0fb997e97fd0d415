"""The packed Linear's registered operator, and its call into the CPU library."""

import torch
from torch import Tensor

from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register

ENTRY = EntryPoint("pk_private_packed_linear", __file__)


def _allocate(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _kernel(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    out, bits = _allocate(x, weight), 8 if weight.is_floating_point() else 4
    weight, scale = (t.view(torch.uint8) if t.itemsize == 1 else t for t in (weight, scale))
    ENTRY(x.device, rows=("weight", "scale"), x=x, weight=weight, scale=scale, out=out, bits=bits)
    return out


packed_linear = register("_packed_linear", _kernel, _allocate)
