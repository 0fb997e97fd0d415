"""The attention of a batch's queries to their rows: on the operator, or as matmuls under a mask.

Both take [B, S, H, D] queries, [B, N, D] rows and entries, the sinks and the scale, which rows are
tokens, and for each query its range of rows and either its range of entries or those that it chose.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ... import ops
from ...ops.runtime.library.selection import host_reads
from ...ops.sparse_attention.native import ENTRY
from ..patching.derivatives import by_autograd, with_plain_backward
from . import selection
from .selection import first_rows, tile_size, within

#: Queries that share their rows. With a window of 128, they score twice as many as each sees.
_BLOCK = 128


def weigh(attention: nn.Module, span: int | None, q: Tensor, *others: Any) -> Tensor:
    """Which code gives the values never depends on whether gradients are on.

    Args:
        span: the most rows that a query sees, if each one's end a row after the last one's.
    """
    if torch.compiler.is_compiling():
        return _masked(q, *others)
    plain: Any = _masked if host_reads(q) else partial(_in_blocks, span)
    has_kernel = selection.has_kernel(ENTRY, attention, q)
    if not has_kernel and (attention.training or not host_reads(q)):
        return plain(q, *others)  # type: ignore[no-any-return]
    sparse = partial(_sparse, ops if has_kernel else ops.reference)
    heads: Tensor = with_plain_backward(sparse, partial(by_autograd, plain), q, *others)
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
    size, parts = q.shape[1] if is_traced else tile_size(q), []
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


def _in_blocks(
    span: int | None,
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
    """For an accelerator: blocks of queries are one batch of matmuls, and the host reads nothing.

    A block scores every entry, and the rows that end with its last query's.
    """
    (batch, length, heads, _), count = q.shape, 0 if entries is None else entries.shape[1]
    width = rows.shape[1] if span is None else min(_BLOCK + span - 1, rows.shape[1])
    most = max(selection.DEVICE_PRODUCTS // (batch * heads * (width + count)), 1)
    block = min(length, _BLOCK, most)

    def in_blocks(tensor: Tensor) -> Tensor:
        """The queries that fill the last one see nothing."""
        if missing := -length % block:
            tensor = pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, missing))
        return torch.unflatten(tensor, 1, (-1, block))

    window, columns = in_blocks(window), torch.arange(width, device=q.device)
    if width < rows.shape[1]:
        columns = columns + (window[..., 1].amax(2, keepdim=True) - width).clamp_min(0)
        places = columns + first_rows(rows)
        keys = rows.flatten(0, 1).index_select(0, places.flatten()).view(*places.shape, -1)
        valid = None if valid is None else valid.flatten()[places]
    else:
        keys = rows[:, None].expand(-1, window.shape[1], -1, -1)
        valid = None if valid is None else valid[:, None]
    sees = within(window, columns[..., None, :])
    sees = sees if valid is None else sees & valid[:, :, None]
    if entries is not None:
        sees = torch.cat([sees, in_blocks(_entry_mask(entries, visible, chosen, slice(None)))], 3)

    parts = []
    tiles = (torch.split(each, most // block, 1) for each in (in_blocks(q * scale), keys, sees))
    for queries, seen, mask in zip(*tiles, strict=True):
        if entries is not None:
            seen = torch.cat([seen, entries[:, None].expand(-1, seen.shape[1], -1, -1)], 2)
        flat = (each.flatten(0, 1) for each in (queries, seen, mask))
        parts.append(_softmax_sum(*flat, sinks).view(batch, -1, *q.shape[2:]))  # type: ignore[call-arg]
    return (torch.cat(parts, 1) if len(parts) > 1 else parts[0])[:, :length]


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
    scores = scores.masked_fill_(~sees[:, :, None], -torch.inf)
    # A finite sink, so that a query which sees nothing gets zeros.
    sink = sinks.clamp_min(torch.finfo(sinks.dtype).min)[:, None].expand(batch, length, heads, 1)
    scores = torch.cat([scores, sink], 3)
    weights = scores.softmax(3)[..., :-1].to(keys.dtype)
    return (weights.flatten(1, 2) @ keys).view(q.shape)
