"""The registered operator of the norm with rope, and its call into the CPU library."""

from torch import Tensor

from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register

ENTRY = EntryPoint("pk_private_norm_rope", __file__)


def _kernel(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None,
    weight_offset: float,
    halves: bool,
) -> Tensor:
    out = x.new_empty(x.shape)
    fields = dict(locals())
    ENTRY(x.device, normalises=eps is not None, **fields)
    return out


norm_rope = register("_norm_rope", _kernel)
