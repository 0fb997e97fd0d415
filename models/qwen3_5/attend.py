"""Causal attention on the kernel, or else on torch's with no mask of tokens squared."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from ... import ops
from ...ops.causal_attention import HEAD_SIZES
from ...ops.runtime.library import amx
from ...ops.runtime.pytorch import gradients
from ...ops.runtime.pytorch.checks import FLOATS
from ..backends import runs_cpu_kernels
from ..patching.derivatives import differentiable_twice, is_plain_tensor, needs_other_derivatives
from ..patching.tracing import is_opaque
from .reach import Reach

#: Up to this many queries times keys, one masked call for the batch is faster than one a sequence.
SMALL_MASK = 1 << 16
#: torch skips no keys under a mask, so a tile wastes half of its square. Its CPU kernel takes its
#: widest blocks of queries from 768 rows on.
QUERY_TILE = 768
#: The same two on an accelerator, where each call is a launch and a mask of 16 MiB is small.
_DEVICE_SMALL_MASK, _DEVICE_QUERY_TILE = 1 << 24, 2048
#: With fewer, reading the keys takes longer than the products.
_QUERIES_FOR_TILES = 16
_INT8 = "_prefillkit_int8"

#: From q, k and v, and a mask or None for the causal one, to heads.
_Sdpa = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def is_small_mask(size: int, like: Tensor) -> bool:
    return size <= (SMALL_MASK if like.is_cpu else _DEVICE_SMALL_MASK)


def query_tile(like: Tensor) -> int:
    return QUERY_TILE if like.is_cpu else _DEVICE_QUERY_TILE


def allow_int8(layer: nn.Module, allowed: bool) -> None:
    """For a full-attention layer. It holds whether `patch` comes before or after."""
    vars(layer)[_INT8] = allowed


def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, reach: Reach) -> Tensor:
    """q is [B, T, H, D], and k and v are [B, S, Hkv, D], ending with the queries' own."""
    if not has_kernel(layer, q, k, v) or _torch_is_faster(q):
        return _attend_in_torch(partial(sdpa, layer), q, k, v, reach)
    shape, bounds = q.shape, reach.bounds
    valid = None if reach.valid is None else reach.valid[:, -k.shape[1] :]
    if bounds is not None:
        q, k, v = (t.flatten(0, 1)[None] for t in (q, k, v))
        valid = None if valid is None else valid.flatten()[None]
    options = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "window": reach.window}
    return run_kernel(layer, q, k, v, key_valid=valid, **options).view(shape)


def has_kernel(layer: Any, *tensors: Tensor) -> bool:
    return (
        all(runs_cpu_kernels(t) and is_plain_tensor(t) and t.dtype in FLOATS for t in tensors)
        and layer.head_dim in HEAD_SIZES
        and not (layer.training and layer.attention_dropout)
        and not needs_other_derivatives(*tensors)
    )


def run_kernel(layer: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    # Under autocast, the cache may hold another dtype.
    k, v = k.to(q.dtype), v.to(q.dtype)
    kernel = partial(ops.causal_attention, q, k, v, scale=layer.scaling, **options)
    if not vars(layer).get(_INT8):
        with differentiable_twice():
            return kernel()
    with torch.no_grad():
        rounded = kernel(int8=True)
    if not gradients.wanted(q, k, v, options.get("prefix_k"), options.get("prefix_v")):
        return rounded
    with differentiable_twice():
        exact = kernel()
    # The values are those of a call without gradients, and the gradients are those of the floats.
    return rounded + (exact - exact.detach())


def _torch_is_faster(q: Tensor) -> bool:
    is_many = q.dtype == torch.bfloat16 and amx.torch_is_faster_in_bf16(kernel_has_tiles=True)
    return is_many and q.shape[1] >= _QUERIES_FOR_TILES


def _attend_in_torch(sdpa: _Sdpa, q: Tensor, k: Tensor, v: Tensor, reach: Reach) -> Tensor:
    """A sequence at a time. Cutting with `split` keeps the backward pass linear too."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    is_whole = reach.valid is None and reach.bounds is None and (reach.window or keys) >= keys
    if is_whole and queries in (1, keys):
        return sdpa(q, k, v, None)
    if is_opaque(q) or queries == 1 or is_small_mask(queries * keys, q):
        return sdpa(q, k, v, reach.dense(batch, queries, keys, q.device))
    valid = torch.ones(batch, keys, dtype=torch.bool) if reach.valid is None else reach.valid
    tensors = q, *_ungrouped(q, k, v), valid[:, -keys:].cpu()
    if reach.bounds is None:
        sequences = [torch.split(t, 1) for t in tensors]
    else:
        sizes = reach.bounds.diff().tolist()
        sequences = [t.flatten(0, 1)[None].split_with_sizes(sizes, 1) for t in tensors]
    each = (_attend_one(sdpa, reach.window, *one) for one in zip(*sequences, strict=True))
    return torch.cat([part for parts in each for part in parts], 1).view(q.shape)


def _attend_one(
    sdpa: _Sdpa, window: int | None, q: Tensor, k: Tensor, v: Tensor, valid: Tensor
) -> Iterator[Tensor]:
    """A sequence's outputs, in parts. Up to its first gap or its window, it needs no mask."""
    count = k.shape[1]
    past, first = count - q.shape[1], int((~valid).cumprod(1).sum())
    start = max(first, past)
    if start > past:
        yield torch.zeros_like(q[:, : start - past])
    if past <= first < count:
        start = first + min(int(valid[:, first:].cumprod(1).sum()), window or count)
        yield sdpa(q[:, first - past : start - past], k[:, first:start], v[:, first:start], None)
    for begin in range(start, count, query_tile(q)):
        end = min(begin + query_tile(q), count)
        keys = slice(max(first, begin - (window or count) + 1), end)
        mask = Reach(valid[:, keys], None, window).dense(1, end - begin, end - keys.start, q.device)
        yield sdpa(q[:, begin - past : end - past], k[:, keys], v[:, keys], mask)


def _ungrouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Given grouped heads, a GPU may fall back to its plain kernel, which stores every score."""
    if q.is_cpu or (group := q.shape[2] // k.shape[2]) == 1:
        return k, v
    return k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)


def sdpa(layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, *_ungrouped(q, k, v)))
    dropout = layer.attention_dropout if layer.training else 0.0
    is_causal = bool(mask is None and q.shape[2] > 1)
    return scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal, scale=layer.scaling, enable_gqa=q.is_cpu
    ).transpose(1, 2)
