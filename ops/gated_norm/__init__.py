"""RMSNorm and a SiLU gate in one pass. Private to `prefillkit.patch`, and for the CPU only."""

from torch import Tensor

from ..runtime.replay import replayed
from . import native
from . import reference as reference


@replayed
def gated_norm(
    x: Tensor, weight: Tensor | None, gate: Tensor | None, eps: float, weight_offset: float
) -> Tensor:
    """x * rsqrt(mean(x^2) + eps) * (weight + weight_offset) * silu(gate), along the last axis.

    It rounds once. Without a weight it only gates, and without a gate it only normalises.
    """
    return native.gated_norm(x, weight, gate, eps, weight_offset)
