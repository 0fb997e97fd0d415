"""widening_linear in plain torch."""

from torch import Tensor
from torch.nn.functional import linear

from ..runtime.pytorch.plain import compute_dtype


def widening_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The definition of `prefillkit.ops.widening_linear.widening_linear`."""
    dtype = compute_dtype(x)
    return linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)).to(
        x.dtype
    )
