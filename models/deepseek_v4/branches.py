"""Attention for the branches of a row, which read the text's entries where they are."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..patching.branches import Branches, in_turn
from . import selection
from .attention import Queries, View, attend
from .norms import Rotation
from .streams import entries_at, kv_rows, overlap_of, project, streams_of


def least_trunk(decoder: Any) -> int:
    """An entry that ends in a branch pools up to this many of the text's tokens."""
    modules = (each for layer in decoder.layers for each in streams_of(layer.self_attn).values())
    return max(map(_lead_of, modules), default=1)


def attend_branches(
    attention: Any, hidden: Tensor, rotations: tuple[Rotation, Rotation], text: View, row: Branches
) -> Tensor:
    """`hidden` is the whole row's, and the layer's and the indexer's rotations the branches'."""
    (rotation, index_rotation), row = rotations, row.beside(hidden)
    queries, modules = Queries(attention, row.cut(hidden)[1], rotation), streams_of(attention)
    positions, numbers = row.positions(), row.numbers()

    # Each branch gets its own copy of the window's rows, so that a query sees one range of them.
    lead = min(text.window - 1, row.text)
    recent = text.rows[:, text.rows.shape[1] - lead :]
    rows = row.led_in(torch.cat([recent, kv_rows(attention, queries.hidden, rotation)], 1), lead)
    ends = torch.arange(len(positions), device=hidden.device) + (numbers + 1) * lead + 1
    window = torch.stack([ends - (positions + 1).clamp_max(text.window), ends], 1)[None]

    streams, chosen = {}, None
    if modules:
        rate = attention.compressor.compress_rate
        shared = {name: each[:, : row.text // rate] for name, each in text.streams.items()}
        own = {name: _own_entries(each, hidden, row) for name, each in modules.items()}
        streams["compressor"] = torch.cat([shared["compressor"], own["compressor"]], 1)
        counts = [len(_last_tokens(row, size, rate)) for size in row.sizes]
        visible = (positions[None, :, None] + 1) // rate
        if "indexer" in modules:
            inputs = queries.hidden, queries.latent, *index_rotation, pad(visible, (1, 0))
            turns = zip(
                in_turn(shared["indexer"], own["indexer"].split_with_sizes(counts, 1)),
                *map(row.each, inputs),
                strict=True,
            )
            parts = [
                selection.choose(modules["indexer"], x, latent, (cos, sin), keys, seen)
                for keys, x, latent, cos, sin, seen in turns
            ]
            chosen = torch.cat(parts, 1)
        else:
            every = torch.arange((row.text + max(row.sizes)) // rate + 1, device=hidden.device)
            chosen = every.where(every < visible, -1)
        before = _table([0, *accumulate(counts)], hidden)[0, numbers, None]
        chosen = chosen + before * (chosen >= row.text // rate)
    view = View(rows, None, text.window, streams, None, None, window, chosen=chosen)
    return attend(attention, queries, view, index_rotation)


def _lead_of(module: Any) -> int:
    return int((1 + overlap_of(module)) * module.compress_rate - 1)


def _last_tokens(row: Branches, size: int, rate: int) -> list[int]:
    """Where entries end in a branch, and one that nothing sees: no operator takes none at all."""
    return [*range(rate - 1 - row.text % rate, size, rate), 0]


def _own_entries(module: Any, hidden: Tensor, row: Branches) -> Tensor:
    """Those of every branch, end to end."""
    lead, start, columns, positions = min(_lead_of(module), row.trunk), 0, [], []
    for size in row.sizes:
        last = _last_tokens(row, size, module.compress_rate)
        columns += [start + lead + each for each in last]
        positions += [row.text + each for each in last]
        start += lead + size
    raw = row.led_in(project(module, hidden[:, row.trunk - lead :]), lead)
    return entries_at(module, raw, _table(columns, raw), _table(positions, raw))


def _table(values: list[int], like: Tensor) -> Tensor:
    return torch.tensor([values]).to(like.device, non_blocking=True)
