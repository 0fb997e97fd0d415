"""The hyper-connections' gradients in plain torch, in half the time that autograd takes."""

import torch
from torch import Tensor

from ..runtime.pytorch.plain import compute_dtype


def hyper_collapse(
    grad: Tensor,
    grad_mixing: Tensor,
    streams: Tensor,
    projection: Tensor,
    base: Tensor,
    scale: Tensor,
    iterations: int,
    norm_eps: float,
    eps: float,
) -> tuple[Tensor, ...]:
    dtype, n = compute_dtype(streams), streams.shape[1]
    wide, grad, projection = streams.to(dtype), grad.to(dtype), projection.to(dtype)
    flat = wide.flatten(1)
    inverse = (torch.linalg.vecdot(flat, flat) / flat.shape[1] + norm_eps).rsqrt()
    # With the tokens last, the small steps run along them.
    part = (torch.arange(len(base), device=base.device) // n).clamp_max(2)
    logits, scales = (projection @ flat.T) * inverse, scale[part, None]
    raw = logits * scales + base[:, None]
    gates = raw[: 2 * n].sigmoid()
    grad_gates = torch.cat([(wide @ grad[..., None])[..., 0].T, 2 * grad_mixing[:, :n].T])
    grad_raw = grad_gates * gates * (1 - gates)
    if len(base) > n:
        comb, after = (torch.unflatten(t, 0, (n, n)) for t in (raw[2 * n :], grad_mixing[:, n:].T))
        grad_raw = torch.cat([grad_raw, _sinkhorn(comb, after, iterations, eps).flatten(0, 1)])

    grad_product, through = grad_raw * scales * inverse, grad_raw * logits
    stretch = (through * scales).sum(0) * inverse.square() / -flat.shape[1]
    grad_flat = torch.addcmul(grad_product.T @ projection, flat, stretch[:, None])
    return (
        torch.addcmul(grad_flat.view(wide.shape), (gates[:n].T + eps)[..., None], grad[:, None]),
        grad_product @ flat,
        grad_raw.sum(1),
        torch.zeros_like(scale, dtype=dtype).index_add(0, part, through.sum(1)),
    )


def _sinkhorn(raw: Tensor, grad: Tensor, iterations: int, eps: float) -> Tensor:
    """From the gradient of the [N, N, T] comb to that of its logits."""
    weights, steps = raw.softmax(1), []
    comb, offset = weights + eps, raw.new_tensor(eps)
    for axis in [0, *[1, 0] * (iterations - 1)]:
        total = comb.sum(axis, keepdim=True) + offset
        steps.append((axis, comb := comb / total, total))
    grad = grad.contiguous()
    for axis, comb, total in reversed(steps):
        grad = (grad - (grad * comb).sum(axis, keepdim=True)) / total
    return weights * (grad - (grad * weights).sum(1, keepdim=True))


def hyper_expand(
    grad: Tensor, streams: Tensor, update: Tensor, post: Tensor, comb: Tensor
) -> tuple[Tensor, ...]:
    dtype = compute_dtype(streams)
    grad, streams, update, post, comb = (t.to(dtype) for t in (grad, streams, update, post, comb))
    grad_update, grad_post = (post[:, None] @ grad)[:, 0], (grad @ update[..., None])[..., 0]
    return comb @ grad, grad_update, grad_post, streams @ grad.mT
