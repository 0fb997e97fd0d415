"""Both mixers on a row that holds a trunk and its branches."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import caches
from ..patching.branches import Branches
from ..patching.stand_in import is_in_place
from . import attend as attention
from .classes import is_attention
from .indexer import can_skip_indexer
from .mixer import Tokens, mix
from .ngrams import is_ngrams, tokens_seen
from .reach import Reach
from .steps import Steps

_Pair = tuple[Tensor, Tensor]


def lead_of(module: Any) -> int | None:
    """How many of the trunk's tokens this module reads for a branch. None if it cannot run one."""
    if is_ngrams(module):
        return tokens_seen(module) if is_in_place(module) else None
    if is_attention(module) and hasattr(module, "indexer"):
        is_ours = can_skip_indexer(module) and attention.has_kernel(module, module.q_norm.weight)
        return module.indexer.compress_ratio if is_ours else None
    return 0


def mix_branches(layer: Any, hidden: Tensor, row: Branches, cache: Any) -> Tensor:
    given = Steps.of(layer, hidden), row.beside(hidden), cache
    output: Tensor = mix(layer, hidden, partial(_convolve, *given), partial(_rule, *given))
    return output


def attend_branches(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, row: Branches, window: int | None
) -> Tensor:
    """q is the branches'. k and v are the text's, as far back as is cached, and then theirs."""
    sizes, row = [k.shape[1] - q.shape[1], q.shape[1]], row.beside(q)
    (text_k, k), (text_v, v) = (t.split_with_sizes(sizes, 1) for t in (k, v))
    if attention.has_kernel(layer, q, k, v):
        options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), row.bounds)
        options |= {"prefix_k": text_k[0].to(q.dtype), "prefix_v": text_v[0].to(q.dtype)}
        return attention.run_kernel(layer, q, k, v, window=window, **options)
    are_long = q.shape[1] >= len(row.sizes) * max(sizes[0], attention.query_tile(q) // 4)
    parts = _one_by_one if are_long else _in_tiles
    return torch.cat([*parts(layer, q, k, v, (text_k, text_v), row, window)], 1)


def _one_by_one(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, text: _Pair, row: Branches, window: int | None
) -> Iterator[Tensor]:
    """For branches that outweigh the text. With zeros for the text's queries, none needs a mask."""
    shared = text[0].shape[1]
    for own_q, *own in zip(*map(row.each, (q, k, v)), strict=True):
        keys, values = (torch.cat(pair, 1) for pair in zip(text, own, strict=True))
        queries = pad(own_q, (0, 0, 0, 0, shared, 0))
        yield attention.attend(layer, queries, keys, values, Reach(window=window))[:, shared:]


def _in_tiles(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, text: _Pair, row: Branches, window: int | None
) -> Iterator[Tensor]:
    """A tile of queries scores the text and the branches that it touches, under one mask."""
    owners, positions, shared = row.numbers(), row.positions(), text[0].shape[1]
    in_text = torch.arange(row.text - shared, row.text, device=q.device)
    starts, size = [0, *accumulate(row.sizes)], attention.query_tile(q)
    for start in range(0, q.shape[1], size):
        tile = slice(start, start + size)
        own = slice(starts[bisect_right(starts, start) - 1], tile.stop)
        back = positions[tile, None] - torch.cat([in_text, positions[own]])
        sees = (back >= 0) & pad(owners[tile, None] == owners[own], (shared, 0), value=True)
        sees = sees if window is None else sees & (back < window)
        keys, values = (torch.cat([a, b[:, own]], 1) for a, b in zip(text, (k, v), strict=True))
        yield attention.sdpa(layer, q[:, tile], keys, values, sees)


def _convolve(
    steps: Steps, row: Branches, cache: Any, layer: Any, mixed: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    kept, history = layer.conv_kernel_size - 1, caches.conv_state(cache, layer.layer_idx)
    before = mixed.new_zeros(1, mixed.shape[2], kept) if history is None else history[..., -kept:]
    last = mixed[:, max(row.trunk - kept, 0) : row.trunk].mT
    after = torch.cat([before, last], 2)[..., -kept:].expand(len(row.sizes), -1, -1)
    q, k, v = steps.convolve(
        mixed.squeeze(0),
        layer.conv1d.weight,
        layer.conv1d.bias,
        torch.cat([before, after]),
        pad(row.bounds + row.trunk, (1, 0)),
    )
    return q[None], k[None], v[None]


def _rule(steps: Steps, row: Branches, cache: Any, layer: Any, tokens: Tokens) -> Tensor:
    rule = steps.delta_rule
    trunk, branches = zip(*map(row.cut, tokens), strict=True)
    state = caches.recurrent_state(cache, layer.layer_idx)
    heads, state = rule(trunk, initial_state=state, output_final_state=True)
    states = state.expand(len(row.sizes), -1, -1, -1)
    return torch.cat([heads, rule(branches, initial_state=states, cu_seqlens=row.bounds)[0]], 1)
