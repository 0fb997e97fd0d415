"""The registered operator, and its call into the C ABI."""

from torch import Tensor

from ..runtime.entry_point import EntryPoint
from ..runtime.registration import register
from ..runtime.selection import backend_for

ENTRY = EntryPoint("pk_scale", __file__)


def _allocate(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _kernel(x: Tensor, factor: float) -> Tensor:
    out = _allocate(x)
    ENTRY(backend_for(x.device), x.device, x=x, factor=factor, out=out)
    return out


scale = register("_scale", _kernel, _allocate)
