"""Which compressed entries each query attends to."""

from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops.runtime.pytorch.checks import FLOATS
from .norms import Rotation, rotate

# At V4-Flash's widths, the queries of this many tokens take 26 MiB in fp32. From 32 MiB, malloc
# would map fresh pages for each tile.
_TILE_TOKENS = 208
# The most products that the plain path holds at once, unless one column of queries has more.
_PLAIN_PRODUCTS = 2**24
_MAX_HEAD_SIZE = 512


def has_kernels(queries: Tensor) -> bool:
    return queries.is_cpu and queries.dtype in FLOATS and queries.shape[-1] <= _MAX_HEAD_SIZE


def tiles(batch: int, length: int) -> list[slice]:
    size = max(_TILE_TOKENS // batch, 1)
    return [slice(start, start + size) for start in range(0, length, size)]


def finished_entries(counts: Tensor, rate: int) -> Tensor:
    """[B, S] for each query, from [B, S + 1] counts of tokens. A padding query has none."""
    return counts[:, 1:].masked_fill(counts.diff(dim=1) == 0, 0) // rate


def flat_ranges(starts: Tensor, ends: Tensor, rows: Tensor) -> Tensor:
    """[B, S, 2] ranges of [B, N, D] rows, once their batch is flattened."""
    first = torch.arange(len(rows), device=rows.device)[:, None] * rows.shape[1]
    return torch.stack([first + starts, first + ends], dim=-1)


def choose(
    indexer: Any, hidden: Tensor, latent: Tensor, rotation: Rotation, keys: Tensor, finished: Tensor
) -> Tensor:
    """[B, S, k] rows of the flattened [B, E, D] keys, or -1. Ties go to the lower row."""
    scorer, k = indexer.scorer, indexer.index_topk
    chosen = finished.new_empty((*finished.shape, k), dtype=torch.int32)
    ranges = flat_ranges(torch.zeros_like(finished), finished, keys)
    for tile in tiles(*finished.shape):
        queries = indexer.q_b_proj(latent[:, tile]).unflatten(-1, (-1, indexer.head_dim))
        cos, sin = (part[:, tile] for part in rotation)
        queries = rotate(queries, (cos, sin))
        weights = scorer.weights_proj(hidden[:, tile]).float()
        weights = weights * (scorer.weights_scaling * scorer.softmax_scale)
        if has_kernels(queries):
            q, w, bounds = (each.flatten(0, 1) for each in (queries, weights, ranges[:, tile]))
            rows = ops.index_topk(q, keys.flatten(0, 1).to(q.dtype), w, bounds, k)
            chosen[:, tile] = torch.unflatten(rows, 0, queries.shape[:2])
        else:
            rows = _plain_topk(queries, keys, weights, finished[:, tile], k)
            chosen[:, tile] = torch.where(rows < 0, -1, rows + ranges[:, tile, :1])
    return chosen


def _plain_topk(queries: Tensor, keys: Tensor, weights: Tensor, finished: Tensor, k: int) -> Tensor:
    """[B, S, k] entries of each query's own sequence. The operator's reference is a loop."""
    (batch, length, heads, _), width = queries.shape, int(finished.max())
    keys, entries = keys[:, :width].float(), torch.arange(width, device=keys.device)
    chosen = finished.new_full((batch, length, k), -1)
    size = max(_PLAIN_PRODUCTS // max(batch * heads * width, 1), 1)
    for start in range(0, length if width else 0, size):
        part = slice(start, start + size)
        products = (queries[:, part].float().flatten(1, 2) @ keys.mT).relu_()
        scores = (weights[:, part, None] @ torch.unflatten(products, 1, (-1, heads)))[:, :, 0]
        limit = finished[:, part, None]
        # Adding zero turns -0 into 0, which a radix sort would tell apart.
        scores = (scores + 0.0).masked_fill_(entries >= limit, -torch.inf)
        best = scores.argsort(dim=-1, descending=True, stable=True)[..., :k]
        chosen[:, part, : best.shape[-1]] = best.masked_fill(best >= limit, -1)
    return chosen
