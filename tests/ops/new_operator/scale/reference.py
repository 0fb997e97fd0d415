"""scale in plain torch."""

from torch import Tensor


def scale(x: Tensor, factor: float) -> Tensor:
    return (x.float() * factor).to(x.dtype)
