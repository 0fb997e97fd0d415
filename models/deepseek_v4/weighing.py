"""The attention of a batch's queries to their rows: on the operator, or as matmuls under a mask.

Both take [B, S, H, D] queries, [B, N, D] rows and entries, the sinks and the scale, which rows are
tokens, and for each query its range of rows and either its range of entries or those that it chose.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ..patching.derivatives import by_autograd, with_plain_backward
from .attention_limits import has_attention_kernel
from .selection import first_rows, tile_size, within


def weigh(attention: nn.Module, q: Tensor, *others: Any) -> Tensor:
    """Which code gives the values never depends on whether gradients are on."""
    if torch.compiler.is_compiling():
        return _masked(q, *others)
    if not (has_kernel := has_attention_kernel(attention, q)) and attention.training:
        return _masked(q, *others)
    sparse = partial(_sparse, ops if has_kernel else ops.reference)
    heads: Tensor = with_plain_backward(sparse, partial(by_autograd, _masked), q, *others)
    return heads


def _sparse(
    operators: Any,
    q: Tensor,
    rows: Tensor,
    entries: Tensor | None,
    sinks: Tensor,
    scale: float,
    valid: Tensor | None,
    window: Tensor,
    visible: Tensor | None,
    chosen: Tensor | None,
) -> Tensor:
    if entries is not None and visible is not None:
        visible = visible + first_rows(entries)
    given = {"q": q, "kv": rows, "window": window + first_rows(rows), "kv_valid": valid}
    given |= {"entries": entries, "entry_range": visible, "indices": chosen}
    flat = {name: each.flatten(0, 1) for name, each in given.items() if each is not None}
    heads: Tensor = operators.sparse_attention(sinks=sinks, scale=scale, **flat)
    return heads.view(q.shape)


def _masked(
    q: Tensor,
    rows: Tensor,
    entries: Tensor | None,
    sinks: Tensor,
    scale: float,
    valid: Tensor | None,
    window: Tensor,
    visible: Tensor | None,
    chosen: Tensor | None,
) -> Tensor:
    """A tile of queries scores only the rows that one of them sees."""
    is_traced, dtype = torch.compiler.is_compiling(), torch.float32 if q.is_cpu else q.dtype
    dtype = torch.promote_types(dtype, q.dtype)
    keys = (rows if entries is None else torch.cat([rows, entries], 1)).to(dtype)
    columns = torch.arange(keys.shape[1], device=q.device)
    size, parts = q.shape[1] if is_traced else tile_size(len(q)), []
    for index, queries in enumerate([q] if is_traced else torch.split(q, size, 1)):
        tile = slice(index * size, (index + 1) * size)
        sees = within(window[:, tile], columns[: rows.shape[1]])
        sees = sees if valid is None else sees & valid[:, None]
        if entries is not None:
            sees = torch.cat([sees, _entry_mask(entries, visible, chosen, tile)], 2)
        seen = keys
        if not is_traced:
            used = sees.flatten(0, 1).any(0).nonzero()[:, 0]
            seen, sees = keys.index_select(1, used), sees.index_select(2, used)
        parts.append(_softmax_sum(queries.to(dtype) * scale, seen, sees, sinks).to(q.dtype))
    return torch.cat(parts, 1)


def _entry_mask(
    entries: Tensor, visible: Tensor | None, chosen: Tensor | None, tile: slice
) -> Tensor:
    count = entries.shape[1]
    if chosen is None:
        assert visible is not None
        return within(visible[:, tile], torch.arange(count, device=entries.device))
    places = torch.where(chosen[:, tile] < 0, count, chosen[:, tile] - first_rows(entries))
    sees = places.new_zeros(*places.shape[:2], count + 1, dtype=torch.bool)
    return sees.scatter(2, places, True)[..., :count]


def _softmax_sum(q: Tensor, keys: Tensor, sees: Tensor, sinks: Tensor) -> Tensor:
    batch, length, heads, _ = q.shape
    scores = (q.flatten(1, 2) @ keys.mT).view(batch, length, heads, keys.shape[1])
    scores = scores.masked_fill(~sees[:, :, None], -torch.inf)
    # A finite sink, so that a query which sees nothing gets zeros.
    sink = sinks.clamp_min(torch.finfo(sinks.dtype).min)[:, None].expand(batch, length, heads, 1)
    weights = torch.cat([scores, sink], 3).softmax(3)[..., :-1].to(keys.dtype)
    return (weights.flatten(1, 2) @ keys).view(q.shape)
