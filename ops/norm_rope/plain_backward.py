"""norm_rope's gradients of x and the weight, in plain torch."""

from torch import Tensor

from ..runtime.pytorch.plain import compute_dtype
from . import reference


def norm_rope(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None,
    weight_offset: float = 0.0,
    halves: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Both values of a pair must have one angle, so that turning back is the transpose."""
    grad = reference.norm_rope(grad.to(compute_dtype(x)), None, cos, -sin, None, halves=halves)
    x, inverse = x.to(grad.dtype), None
    if eps is not None:
        inverse = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        x = x * inverse
    grad_weight = None if weight is None else (grad * x).sum((0, 1))
    grad = grad if weight is None else grad * (weight.to(grad.dtype) + weight_offset)
    if inverse is not None:
        grad = (grad - x * (grad * x).mean(-1, keepdim=True)) * inverse
    return grad, grad_weight
