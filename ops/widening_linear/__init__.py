"""A Linear layer that reads 16-bit weights in place. Private to `prefillkit.patch`; CPU only."""

from torch import Tensor

from ..runtime.pytorch.replay import replayed
from . import native
from . import reference as reference


@replayed
def widening_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[M, K] x times the [N, K] weight's transpose, plus bias: summed in fp32, and rounded once."""
    return native.widening_linear(x, weight, bias)
