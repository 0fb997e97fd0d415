"""The hyper-connections in plain torch."""

import torch
from torch import Tensor

from ..runtime.pytorch.plain import compute_dtype


def hyper_collapse(
    streams: Tensor,
    projection: Tensor,
    base: Tensor,
    scale: Tensor,
    iterations: int,
    norm_eps: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The definition of `prefillkit.ops.hyper_connection.hyper_collapse`."""
    wide, n = streams.to(compute_dtype(streams)), streams.shape[1]
    flat = wide.flatten(1)
    logits = flat @ projection.to(flat.dtype).T * (flat.square().mean(1, True) + norm_eps).rsqrt()
    part = (torch.arange(len(base), device=base.device) // n).clamp_max(2)
    pre, post, comb = (logits * scale[part] + base).tensor_split([n, 2 * n], dim=1)
    out = ((pre.sigmoid() + eps)[..., None] * wide).sum(1).to(streams.dtype)
    if len(base) == n:
        return out, post
    comb = torch.unflatten(comb, 1, (n, n)).softmax(2) + eps
    for axis in [1, *[2, 1] * (iterations - 1)]:
        comb = comb / (comb.sum(axis, keepdim=True) + eps)
    return out, torch.cat([2 * post.sigmoid(), comb.flatten(1)], dim=1)


def hyper_expand(streams: Tensor, update: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """The definition of `prefillkit.ops.hyper_connection.hyper_expand`."""
    wide, update, post, comb = (t.to(compute_dtype(streams)) for t in (streams, update, post, comb))
    return (post[..., None] * update[:, None] + comb.mT @ wide).to(streams.dtype)
