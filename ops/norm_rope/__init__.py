"""RMSNorm and interleaved rope in one pass. Private to the models; CPU only."""

from torch import Tensor

from ..runtime.pytorch.replay import replayed
from . import native
from . import reference as reference


@replayed
def norm_rope(
    x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float | None
) -> Tensor:
    """Normalise [T, H, D] heads, scale them by a [D] weight, and rotate their last R values.

    cos and sin are [T, R]. With no eps it does not normalise. It rounds once.
    """
    return native.norm_rope(x, weight, cos, sin, eps)
