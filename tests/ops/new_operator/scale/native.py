"""The registered operator, and its call into the C ABI."""

from torch import Tensor

from ..runtime.library.selection import backend_for
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register

ENTRY = EntryPoint("pk_scale", __file__)


def _allocate(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _kernel(x: Tensor, factor: float) -> Tensor:
    out = _allocate(x)
    ENTRY(backend_for(x.device), x.device, x=x, factor=factor, out=out)
    return out


scale = register("_scale", _kernel, _allocate)
