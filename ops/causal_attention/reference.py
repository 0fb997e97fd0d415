"""causal_attention in plain torch, a few queries of one sequence at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.pytorch.checks import Indices
from ..runtime.pytorch.plain import compute_dtype, sequence_rows, without_autocast

_TILE = 256


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    cu_seqlens_q: Indices | None = None,
    cu_seqlens_k: Indices | None = None,
    key_valid: Tensor | Sequence[Sequence[bool]] | None = None,
    window: int | None = None,
    indices: Tensor | None = None,
    prefix_k: Tensor | None = None,
    prefix_v: Tensor | None = None,
    page_table: Indices | None = None,
    int8: bool = False,
) -> Tensor:
    """The definition of `prefillkit.ops.causal_attention`. `int8` changes nothing here."""
    dtype, device = compute_dtype(q), q.device
    queries = q.flatten(0, 1).to(dtype) * (q.shape[3] ** -0.5 if scale is None else scale)
    valid = torch.as_tensor(True if key_valid is None else key_valid, device=device).bool()
    valid = valid.expand(k.shape[:2]).flatten()
    asking = sequence_rows(cu_seqlens_q, *q.shape[:2])
    held = sequence_rows(cu_seqlens_k, len(q), k.shape[1])
    parts = []
    for n, (own, span) in enumerate(zip(asking, held, strict=True)):
        rows = torch.arange(span.start, span.stop, device=device)
        if page_table is not None:
            places, pages = rows - span.start, torch.as_tensor(page_table[n], device=device).long()
            rows = pages[places // k.shape[1]] * k.shape[1] + places % k.shape[1]
        keys, values = (
            _after(prefix, t.flatten(0, 1)[rows].where(valid[rows, None, None], 0).to(dtype))
            for prefix, t in ((prefix_k, k), (prefix_v, v))
        )
        shown = torch.cat([valid.new_ones(len(keys) - len(rows)), valid[rows]])
        for first in range(own.start, own.stop, _TILE):
            tile = slice(first, min(first + _TILE, own.stop))
            if indices is None:
                last = torch.arange(tile.start, tile.stop, device=device) + len(keys) - own.stop
                ago = last[:, None] - torch.arange(len(keys), device=device)
                times = (ago >= 0) & (ago < (window or len(keys)))
            else:
                chosen = indices.flatten(0, 1)[tile].long() + 1
                times = chosen.new_zeros(len(chosen), len(keys) + 1)
                times = times.scatter_add(1, chosen, torch.ones_like(chosen))[:, 1:]
            with without_autocast(q):
                parts.append(_attend(queries[tile], keys, values, times * shown))
    unused = torch.zeros_like(queries[sum(map(len, parts)) :])
    return torch.cat([*parts, unused]).view(q.shape).to(q.dtype)


def _after(prefix: Tensor | None, own: Tensor) -> Tensor:
    return own if prefix is None else torch.cat([prefix.to(own.dtype), own])


def _attend(q: Tensor, k: Tensor, v: Tensor, times: Tensor) -> Tensor:
    """`times` is [queries, keys]: how often a query sees a key."""
    sees_any = times.any(1, keepdim=True)
    logits = torch.einsum("thgd,shd->hgts", torch.unflatten(q, 1, (k.shape[1], -1)), k)
    weights = (logits + times.to(q.dtype).log().where(sees_any, 0)).softmax(3) * sees_any
    return torch.einsum("hgts,shd->thgd", weights, v).flatten(1, 2)
