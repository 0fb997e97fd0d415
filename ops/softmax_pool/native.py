"""The softmax pooling's registered operator, and its call into the CPU library."""

from torch import Tensor

from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register

ENTRY = EntryPoint("pk_private_softmax_pool", __file__)


def _allocate(groups: Tensor, bias: Tensor) -> Tensor:
    return groups.new_empty(*groups.shape[:2], bias.numel() // max(groups.shape[2], 1))


def _kernel(groups: Tensor, bias: Tensor, opens: Tensor) -> Tensor:
    out = _allocate(groups, bias)
    ENTRY(out.device, groups=groups, bias=bias, opens=opens, out=out)
    return out


softmax_pool = register("_softmax_pool", _kernel, _allocate)
