"""RMSNorm and a gate in one pass. Private to `prefillkit.patch`."""

from torch import Tensor

from ..runtime.pytorch import gradients
from ..runtime.pytorch.replay import replayed
from . import backward, native
from . import reference as reference


@replayed
def gated_norm(
    x: Tensor,
    weight: Tensor | None,
    gate: Tensor | None,
    eps: float,
    weight_offset: float,
    sigmoid: bool = False,
) -> Tensor:
    """x * rsqrt(mean(x^2) + eps) * (weight + weight_offset) * silu(gate), along the last axis.

    It rounds once. Without a weight it only gates, and without a gate it only normalises.
    `sigmoid` puts that function in the place of silu.
    """
    if not gradients.wanted(x, weight, gate):
        return native.gated_norm(x, weight, gate, eps, weight_offset, sigmoid)
    out: Tensor = backward.gated_norm(
        x=x, weight=weight, gate=gate, eps=eps, weight_offset=weight_offset, sigmoid=sigmoid
    )
    return out
