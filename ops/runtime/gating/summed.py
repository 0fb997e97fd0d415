"""Cases for a private operator whose outputs are sums in fp32, rounded once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import case

#: The error of a sum in fp32, over the sum of its terms' magnitudes.
SUM = 2**-20


def widened(arguments: Sequence[Any]) -> list[Any]:
    """With the ordinary float tensors in float64."""
    ordinary = (isinstance(a, Tensor) and a.dtype in case.DTYPE_NAMES for a in arguments)
    return [a.double() if is_so else a for a, is_so in zip(arguments, ordinary, strict=True)]


def error(name: str, actual: Tensor, exact: Tensor, slack: Tensor, dtype: torch.dtype) -> float:
    """The worst error, as a share of one rounding plus the slack. NaN is right where it is due."""
    actual, number = actual.cpu(), torch.finfo(dtype)
    case.require_like(name, actual, exact.shape, dtype)
    allowed = number.eps / 2 * (exact.abs() + number.smallest_normal) + slack
    return case.worst(((actual - exact).abs() / allowed)[~(actual.isnan() & exact.isnan())])
