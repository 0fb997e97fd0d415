"""Which compressed entries each query attends to."""

from typing import Any

import torch
from torch import Tensor, nn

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


def tile_size(batch: int) -> int:
    return max(_TILE_TOKENS // batch, 1)


def tiles(module: nn.Module, batch: int, length: int) -> list[slice]:
    """In training there is one, so that adapters' dropout draws what it draws in the stock code."""
    if module.training or torch.compiler.is_compiling():
        return [slice(None)] if length else []
    return [slice(start, start + tile_size(batch)) for start in range(0, length, tile_size(batch))]


def finished_entries(counts: Tensor, rate: int) -> Tensor:
    """[B, S, 2] each query's range of them, from [B, S + 1] counts of tokens. Padding has none."""
    ends = counts[:, 1:].masked_fill(counts.diff(dim=1) == 0, 0) // rate
    return torch.stack([torch.zeros_like(ends), ends], dim=-1)


def packed_entries(offsets: Tensor, rate: int) -> Tensor:
    """The same for packed sequences, from each token's offset in its own."""
    ends = ((offsets + 1) % rate == 0).cumsum(1)
    return torch.stack([ends - (offsets + 1) // rate, ends], dim=-1)


def first_rows(rows: Tensor) -> Tensor:
    """[B, 1, 1] where each sequence of [B, N, D] rows begins, once their batch is flattened."""
    return torch.arange(len(rows), device=rows.device)[:, None, None] * rows.shape[1]


@torch.no_grad()
def choose(
    indexer: Any, hidden: Tensor, latent: Tensor, rotation: Rotation, keys: Tensor, visible: Tensor
) -> Tensor:
    """[B, S, k] rows of the flattened [B, E, D] keys, or -1. Ties go to the lower row."""
    scorer, k, first = indexer.scorer, indexer.index_topk, first_rows(keys)
    chosen = visible.new_empty((*visible.shape[:2], k), dtype=torch.int32)
    for tile in tiles(indexer, *visible.shape[:2]):
        queries = indexer.q_b_proj(latent[:, tile]).unflatten(-1, (-1, indexer.head_dim))
        cos, sin = (part[:, tile] for part in rotation)
        queries = rotate(queries, (cos, sin))
        weights = scorer.weights_proj(hidden[:, tile]).float()
        weights = weights * (scorer.weights_scaling * scorer.softmax_scale)
        if has_kernels(queries):
            ranges = visible[:, tile] + first
            q, w, bounds = (each.flatten(0, 1) for each in (queries, weights, ranges))
            rows = ops.index_topk(q, keys.detach().flatten(0, 1).to(q.dtype), w, bounds, k)
            chosen[:, tile] = torch.unflatten(rows, 0, queries.shape[:2])
        else:
            rows = _plain_topk(queries, keys, weights, visible[:, tile], k)
            chosen[:, tile] = torch.where(rows < 0, -1, rows + first)
    return chosen


def _plain_topk(queries: Tensor, keys: Tensor, weights: Tensor, visible: Tensor, k: int) -> Tensor:
    """[B, S, k] entries of each query's own sequence. The operator's reference is a loop."""
    batch, length, heads, _ = queries.shape
    width = keys.shape[1] if torch.compiler.is_compiling() else int(visible.max())
    keys, entries = keys[:, :width].float(), torch.arange(width, device=keys.device)
    chosen = visible.new_full((batch, length, k), -1)
    size = max(_PLAIN_PRODUCTS // max(batch * heads * width, 1), 1)
    for start in range(0, length if width else 0, size):
        part = slice(start, start + size)
        products = (queries[:, part].float().flatten(1, 2) @ keys.mT).relu_()
        scores = (weights[:, part, None] @ torch.unflatten(products, 1, (-1, heads)))[:, :, 0]
        unseen = ~within(visible[:, part], entries)
        # Adding zero turns -0 into 0, which a radix sort would tell apart.
        scores = (scores + 0.0).masked_fill_(unseen, -torch.inf)
        best = scores.argsort(dim=-1, descending=True, stable=True)[..., :k]
        chosen[:, part, : best.shape[-1]] = best.masked_fill(unseen.gather(2, best), -1)
    return chosen


def within(ranges: Tensor, rows: Tensor) -> Tensor:
    """[..., N] whether each of N rows is in each of [..., 2] ranges."""
    return (ranges[..., :1] <= rows) & (rows < ranges[..., 1:])
