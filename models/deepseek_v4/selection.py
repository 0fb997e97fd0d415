"""Which compressed entries each query attends to."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...ops.index_topk.native import ENTRY
from ...ops.runtime.library.selection import host_reads
from ...ops.runtime.pytorch.checks import FLOATS
from ...ops.runtime.pytorch.entry_point import EntryPoint
from ..backends import runs_cpu_kernels
from .kernel_limits import is_served
from .norms import Rotation, rotate

# At V4-Flash's widths, the queries of this many tokens take 26 MiB in fp32. From 32 MiB, malloc
# would map fresh pages for each tile.
_TILE_TOKENS = 208
# The most products that the plain path holds at once, unless one column of queries has more.
_PLAIN_PRODUCTS = 2**24
# The same two on an accelerator, where each tile costs launches: 1 GiB of queries in fp32.
_DEVICE_TILE_TOKENS, DEVICE_PRODUCTS = 8192, 2**29
_MAX_HEAD_SIZE = 512


def has_kernel(entry: EntryPoint, module: nn.Module, queries: Tensor) -> bool:
    """For `sparse_attention` or `index_topk`, on these [..., D] queries."""
    size = queries.shape[-1]
    if not (runs_cpu_kernels(queries) or is_served(entry, module, queries, D=size)):
        return False
    return queries.dtype in FLOATS and size <= _MAX_HEAD_SIZE


def tile_size(tokens: Tensor) -> int:
    """In columns of [B, S, ...] tokens."""
    return max((_TILE_TOKENS if host_reads(tokens) else _DEVICE_TILE_TOKENS) // len(tokens), 1)


def tiles(module: nn.Module, tokens: Tensor) -> list[slice]:
    """In training there is one, so that adapters' dropout draws what it draws in the stock code."""
    length = tokens.shape[1]
    if module.training or torch.compiler.is_compiling():
        return [slice(None)] if length else []
    size = tile_size(tokens)
    return [slice(start, start + size) for start in range(0, length, size)]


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
    for tile in tiles(indexer, visible):
        queries = indexer.q_b_proj(latent[:, tile]).unflatten(-1, (-1, indexer.head_dim))
        cos, sin = (part[:, tile] for part in rotation)
        queries = rotate(queries, (cos, sin))
        weights = scorer.weights_proj(hidden[:, tile]).float()
        weights = weights * (scorer.weights_scaling * scorer.softmax_scale)
        if _has_topk_kernel(indexer, queries):
            ranges = visible[:, tile] + first
            q, w, bounds = (each.flatten(0, 1) for each in (queries, weights, ranges))
            rows = ops.index_topk(q, keys.detach().flatten(0, 1).to(q.dtype), w, bounds, k)
            chosen[:, tile] = torch.unflatten(rows, 0, queries.shape[:2])
        else:
            rows = _plain_topk(queries, keys, weights, visible[:, tile], k)
            chosen[:, tile] = torch.where(rows < 0, -1, rows + first)
    return chosen


def _has_topk_kernel(indexer: Any, queries: Tensor) -> bool:
    # The compiler cannot trace the question to an accelerator's backend.
    may_ask = runs_cpu_kernels(queries) or not torch.compiler.is_compiling()
    return may_ask and has_kernel(ENTRY, indexer, queries)


def _plain_topk(queries: Tensor, keys: Tensor, weights: Tensor, visible: Tensor, k: int) -> Tensor:
    """[B, S, k] entries of each query's own sequence. The operator's reference is a loop."""
    batch, length, heads, _ = queries.shape
    may_read = host_reads(visible) and not torch.compiler.is_compiling()
    width = int(visible.max()) if may_read else keys.shape[1]
    keys, entries = keys[:, :width].float(), torch.arange(width, device=keys.device)
    chosen = visible.new_full((batch, length, k), -1)
    most = _PLAIN_PRODUCTS if host_reads(visible) else DEVICE_PRODUCTS
    size = max(most // max(batch * heads * width, 1), 1)
    for start in range(0, length if width else 0, size):
        part = slice(start, start + size)
        products = (queries[:, part].float().flatten(1, 2) @ keys.mT).relu_()
        scores = (weights[:, part, None] @ torch.unflatten(products, 1, (-1, heads)))[:, :, 0]
        unseen = ~within(visible[:, part], entries)
        # Adding zero turns -0 into 0, which a radix sort would tell apart.
        scores = (scores + 0.0).masked_fill_(unseen, -torch.inf)
        best = scores.argsort(dim=-1, descending=True, stable=True)[..., :k]
        chosen[:, part, : best.shape[-1]] = best.masked_fill(unseen.gather(2, best), -1)
        del products, scores, best
    return chosen


def within(ranges: Tensor, rows: Tensor) -> Tensor:
    """[..., N] whether each of N rows is in each of [..., 2] ranges."""
    return (ranges[..., :1] <= rows) & (rows < ranges[..., 1:])
