"""Multiplication by a number: the smallest whole operator."""

from torch import Tensor

from ..runtime.pytorch import checks
from ..runtime.pytorch.replay import replayed
from . import native


@replayed
def scale(x: Tensor, factor: float) -> Tensor:
    checks.check_tensor("x", x, checks.FLOATS, None, ("D",))
    return native.scale(x, factor)
