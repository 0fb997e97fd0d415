"""gated_norm in plain torch."""

from torch import Tensor
from torch.nn.functional import silu

from ..runtime.pytorch.plain import compute_dtype


def gated_norm(
    x: Tensor,
    weight: Tensor | None,
    gate: Tensor | None,
    eps: float,
    weight_offset: float,
    sigmoid: bool = False,
) -> Tensor:
    """The definition of `prefillkit.ops.gated_norm.gated_norm`."""
    y = x.to(compute_dtype(x))
    if weight is not None:
        y = y * (y.square().mean(-1, keepdim=True) + eps).rsqrt()
        y = y * (weight.to(y.dtype) + weight_offset)
    if gate is not None:
        y = y * (Tensor.sigmoid if sigmoid else silu)(gate.to(y.dtype))
    return y.to(x.dtype)
