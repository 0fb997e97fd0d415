"""norm_rope in plain torch."""

import torch
from torch import Tensor

from ..runtime.pytorch.plain import compute_dtype


def norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None,
    weight_offset: float = 0.0,
    halves: bool = False,
) -> Tensor:
    """The definition of `prefillkit.ops.norm_rope.norm_rope`."""
    y = x.to(compute_dtype(x))
    if eps is not None:
        y = y * (y.square().mean(-1, keepdim=True) + eps).rsqrt()
    if weight is not None:
        y = y * (weight.to(y.dtype) + weight_offset)
    if halves:
        first, second, kept = y.tensor_split([cos.shape[-1] // 2, cos.shape[-1]], dim=-1)
        turned, partners = torch.cat([first, second], dim=-1), torch.cat([-second, first], dim=-1)
        return torch.cat([turned * cos[:, None] + partners * sin[:, None], kept], -1).to(x.dtype)
    kept, turned = y.tensor_split([y.shape[-1] - cos.shape[-1]], dim=-1)
    partners = torch.stack([-turned[..., 1::2], turned[..., ::2]], dim=-1).flatten(-2)
    return torch.cat([kept, turned * cos[:, None] + partners * sin[:, None]], dim=-1).to(x.dtype)
