"""The packed Linear's registered operator, and its call into the CPU library."""

import torch
from torch import Tensor

from ..runtime.library.selection import backend_for
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register

ENTRY = EntryPoint("pk_private_packed_linear", __file__)


def _allocate(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _kernel(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    backend, out = backend_for(x.device), _allocate(x, weight)
    ENTRY(
        backend,
        x.device,
        x=x,
        weight=backend.readable(weight.view(torch.uint8)),
        scale=backend.readable(scale.view(torch.uint8) if scale.itemsize == 1 else scale),
        out=out,
        bits=8 if weight.is_floating_point() else 4,
    )
    return out


packed_linear = register("_packed_linear", _kernel, _allocate)
