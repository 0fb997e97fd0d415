"""The widening Linear's registered operator, and its call into the CPU library."""

from torch import Tensor

from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register

ENTRY = EntryPoint("pk_private_widening_linear", __file__)


def _allocate(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = _allocate(x, weight)
    ENTRY(x.device, x=x, weight=weight, bias=bias, out=out)
    return out


widening_linear = register("_widening_linear", _kernel, _allocate)
