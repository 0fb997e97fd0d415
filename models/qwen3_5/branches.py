"""Both mixers on a row that holds a trunk and its branches."""

from functools import partial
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
from .steps import Steps


def lead_of(module: Any) -> int | None:
    """How many of the trunk's tokens this module reads for a branch. None if it cannot run one."""
    if is_ngrams(module):
        return tokens_seen(module) if is_in_place(module) else None
    if is_attention(module) and hasattr(module, "indexer"):
        is_ours = can_skip_indexer(module) and attention.has_kernel(module, module.q_norm.weight)
        return module.indexer.compress_ratio if is_ours else None
    return 0


def mix_branches(layer: Any, hidden: Tensor, row: Branches, cache: Any) -> Tensor:
    given = Steps.of(layer, hidden), row, cache
    output: Tensor = mix(layer, hidden, partial(_convolve, *given), partial(_rule, *given))
    return output


def attend_branches(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, row: Branches, window: int | None
) -> Tensor:
    """q is the branches'. k and v are the text's, as far back as is cached, and then theirs."""
    shared = k.shape[1] - q.shape[1]
    if attention.has_kernel(layer, q, k, v):
        (text_k, k), (text_v, v) = (t.split_with_sizes([shared, q.shape[1]], 1) for t in (k, v))
        options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), row.bounds)
        options |= {"prefix_k": text_k[0].to(q.dtype), "prefix_v": text_v[0].to(q.dtype)}
        return attention.run_kernel(layer, q, k, v, window=window, **options)
    owners = pad(row.numbers(), (shared, 0), value=-1)
    text = torch.arange(row.text - shared, row.text, device=owners.device)
    positions, parts = torch.cat([text, row.positions()]), []
    size = attention.query_tile(q)
    for start in range(shared, k.shape[1], size):
        end = start + size
        back = positions[start:end, None] - positions[:end]
        sees = (back >= 0) & ((owners[:end] < 0) | (owners[:end] == owners[start:end, None]))
        sees = sees if window is None else sees & (back < window)
        tile = q[:, start - shared : end - shared]
        parts.append(attention.sdpa(layer, tile, k[:, :end], v[:, :end], sees.to(q.device)))
    return torch.cat(parts, 1)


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
