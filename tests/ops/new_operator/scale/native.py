"""The registered operator, and its call into the C ABI."""

from torch import Tensor

from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register

ENTRY = EntryPoint("pk_scale", __file__)


def _kernel(x: Tensor, factor: float) -> Tensor:
    out = x.new_empty(x.shape)
    ENTRY(x.device, x=x, factor=factor, out=out)
    return out


scale = register("_scale", _kernel)
