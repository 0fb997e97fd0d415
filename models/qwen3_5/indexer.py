"""Qwen4's choice of tokens for each query, without the scores of every query and block at once."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import ops
from ..patching.branches import Branches, in_turn
from ..patching.classes import class_name, stock_class
from ..patching.modules import can_skip
from .heads import Rotation, rotate_heads


def counts_tokens(indexer: Any) -> bool:
    """Earlier releases of transformers give the indexer a dense mask, and cache other states."""
    return hasattr(_modelling(indexer), "prepare_compression_groups")


def can_skip_indexer(attention: Any) -> bool:
    return can_skip(attention.indexer, class_name(attention).replace("Attention", "QSAIndexer"))


@torch.no_grad()
def choose_tokens(
    indexer: Any, hidden: Tensor, rotation: Rotation, counts: Tensor, cache: Any
) -> Tensor | None:
    """[B, T, K] columns, with -1 for none. None if the budget covers all that each query sees."""
    heads = _project(indexer, hidden)
    keys = _block_keys(indexer, heads[:, :, -1], rotation, counts, cache)
    return _choose(indexer, heads, rotation, keys, counts)


@torch.no_grad()
def choose_in_branches(
    indexer: Any, hidden: Tensor, rotation: Rotation, counts: Tensor, cache: Any, row: Branches
) -> tuple[Tensor | None, Tensor | None]:
    """The same for a trunk, and for its branches, whose columns follow the text's end to end."""
    size, inputs = indexer.compress_ratio, (_project(indexer, hidden), *rotation)
    heads, cos, sin = (row.cut(each)[0] for each in inputs)
    keys = _block_keys(indexer, heads[:, :, -1], (cos, sin), counts, cache)
    for_trunk = _choose(indexer, heads, (cos, sin), keys, counts)
    if (row.text + max(row.sizes)) // size <= indexer.token_budget // size:
        return for_trunk, None

    # A branch's first block starts with the text's last tokens.
    blocks, lead = divmod(row.text, size)
    branches = list(zip(*(row.each_led_in(each, lead) for each in inputs), strict=True))
    own = [
        _block_keys(indexer, x[:, :, -1], (cos, sin), torch.arange(x.shape[1] + 1)[None], None)
        for x, cos, sin in branches
    ]
    parts, every = [], torch.arange(row.text + max(row.sizes) + 1)[None]
    for seen, branch, before in zip(
        in_turn(keys[:, :blocks], own), branches, row.bounds, strict=False
    ):
        heads, cos, sin = (each[:, lead:] for each in branch)
        counts = every[:, : row.text + heads.shape[1] + 1]
        columns: Any = _choose(indexer, heads, (cos, sin), seen, counts, always=True)
        parts.append(columns + before * (columns >= row.text))
    return for_trunk, torch.cat(parts, 1)


def _project(indexer: Any, hidden: Tensor) -> Tensor:
    """[B, T, heads + 1, D] the queries, and last the key."""
    heads: Tensor = indexer.index_qk_proj(hidden).unflatten(2, (-1, indexer.index_head_dim))
    return heads


def _choose(
    indexer: Any,
    heads: Tensor,
    rotation: Rotation,
    keys: Tensor,
    counts: Tensor,
    always: bool = False,
) -> Tensor | None:
    (batch, length), size = heads.shape[:2], indexer.compress_ratio
    most = indexer.token_budget // size
    if keys.shape[1] <= most and not always:
        return None
    counts = counts.view(batch, -1)
    steps = counts[:, -length - 1 :].diff()
    seen = counts[:, -length:] * (steps > 0)
    # The counts jump where a packed sequence starts.
    first, end = ((seen - 1) * (steps > 1)).cummax(1).values // size, seen // size
    if (end - first).max() <= most and not always:
        return None

    def columns_of(ranks: Tensor) -> Tensor:
        found = torch.searchsorted(counts, ranks.contiguous(), right=True, out_int32=True)
        # A static cache's counts begin with negative ones.
        return found + (int(counts[0, 0]) - 1)

    q = rotate_heads(heads[:, :, :-1], rotation, indexer.q_layernorm).flatten(0, 1)
    blocks, weights = keys.shape[1], q.new_ones(q.shape[:2])
    ranges = (
        torch.stack([first, end.maximum(first)], 2) + torch.arange(batch)[:, None, None] * blocks
    )
    chosen = ops.index_topk(q, keys.flatten(0, 1).to(q.dtype), weights, ranges.flatten(0, 1), most)
    # Its -1 reads the row that is added here.
    table = columns_of(torch.arange(blocks * size).expand(batch, -1)).view(-1, size)
    whole = pad(table, (0, 0, 0, 1), value=-1)[chosen].view(batch, length, -1)
    tail = end[..., None] * size + torch.arange(size - 1)
    tail = columns_of(tail.masked_fill(tail >= seen[..., None], -1).flatten(1))
    return torch.cat([whole, tail.view(batch, length, size - 1)], 2)


def _block_keys(indexer: Any, k: Tensor, rotation: Rotation, counts: Tensor, cache: Any) -> Tensor:
    """[B, blocks, D], cached ones included. A block has the mean key and its first position."""
    index, size = indexer.layer_idx, indexer.compress_ratio
    parts = k, *(part.expand(len(k), -1, -1) for part in rotation)
    tail = None if cache is None else cache.get_compression_tail(index)
    cut = _modelling(indexer).prepare_compression_groups
    groups, tail = cut(torch.cat(parts, 2), counts, group_size=size, tail=tail)
    members, cos, sin = groups.split([part.shape[2] for part in parts], 3)
    means = members.float().mean(2, keepdim=True).to(k.dtype)
    keys = rotate_heads(means, (cos[:, :, 0], sin[:, :, 0]), indexer.k_layernorm)[:, :, 0]
    if cache is not None:
        # Under autocast, transformers caches them in the rope's wider dtype.
        keys = keys.to(groups.dtype)
        keys = cache.update_compressed_states(
            keys, index, counts, k.shape[1], group_size=size, tail=tail, groups=groups
        )
    return keys


def _modelling(indexer: Any) -> Any:
    return sys.modules[stock_class(indexer).__module__]
