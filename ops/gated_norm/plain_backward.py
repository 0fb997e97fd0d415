"""The gated norm's gradients in plain torch, for a backend without a backward kernel."""

from torch import Tensor
from torch.nn.functional import silu

from ..runtime.pytorch.plain import compute_dtype, silu_slope


def gated_norm_gradients(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    gate: Tensor | None,
    eps: float,
    weight_offset: float,
    sigmoid: bool = False,
) -> list[Tensor | None]:
    """Those of x, weight and gate."""
    dtype = compute_dtype(x)
    ungated, grad_out = x.to(dtype), grad_out.to(dtype)
    function, slope = (Tensor.sigmoid, _sigmoid_slope) if sigmoid else (silu, silu_slope)
    d_x = grad_out if gate is None else grad_out * function(gate.to(dtype))
    d_weight = None
    if weight is not None:
        factor = (ungated.square().mean(-1, keepdim=True) + eps).rsqrt()
        unit, scale = ungated * factor, weight.to(dtype) + weight_offset
        d_weight, d_unit, ungated = (
            (d_x * unit).sum_to_size(weight.shape),
            d_x * scale,
            unit * scale,
        )
        d_x = factor * (d_unit - unit * (d_unit * unit).mean(-1, keepdim=True))
    d_gate = None if gate is None else grad_out * ungated * slope(gate.to(dtype))
    return [d_x, d_weight, d_gate]


def _sigmoid_slope(x: Tensor) -> Tensor:
    return x.sigmoid() * (-x).sigmoid()
