"""RMSNorm and rope in one pass. Private to the models; CPU only."""

from torch import Tensor

from ..runtime.pytorch.replay import replayed
from . import native
from . import reference as reference


@replayed
def norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None,
    weight_offset: float = 0.0,
    halves: bool = False,
) -> Tensor:
    """Normalise [T, H, D] heads, scale them by a [D] weight, and rotate R of their values.

    Those are the last, in pairs of neighbours, or with `halves` the first, value i with i + R / 2.
    cos and sin are [T, R]. With no eps it does not normalise. It rounds once.
    """
    return native.norm_rope(x, weight, cos, sin, eps, weight_offset, halves)
