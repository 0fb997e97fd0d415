"""Several Linear layers on one input."""

from torch import Tensor, nn


def project(x: Tensor, *linears: nn.Module) -> tuple[Tensor, ...]:
    """`linear(x)` for each."""
    return tuple(linear(x) for linear in linears)
