"""DeepSeek-V4's attention on the sparse operators, for `patch` and for a split prefill alike.

A query reads only its window and its entries. Queries exist a tile at a time, since they are eight
times as wide as the layer's input.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.runtime.pytorch import gradients
from . import selection
from .norms import Rotation, normalise, rotate
from .weighing import weigh


@dataclass(frozen=True)
class View:
    """What S queries in adjacent columns can see."""

    rows: Tensor  # [B, N, D] KV rows that end with the last query's own
    valid: Tensor | None  # [B, N or more] bool, which ends there too; False for padding
    window: int
    streams: dict[str, Tensor]  # [B, entries, D], in a layer that has a compressor
    counts: Tensor | None  # [B, S + 1] tokens before each query and after the last, likewise
    offsets: Tensor | None = None  # [B, S] in their place, each query's in its packed sequence
    # For queries that are not adjacent, [B, S, 2] each one's range of rows and of entries.
    row_ranges: Tensor | None = None
    entry_ranges: Tensor | None = None
    chosen: Tensor | None = None  # [B, S, K] in the place of that range, its entries or -1


class Queries:
    """Made before the keys, so that adapters' dropout draws in the stock order."""

    def __init__(self, attention: Any, hidden: Tensor, rotation: Rotation) -> None:
        self.hidden, self.rotation, self._attention = hidden, rotation, attention
        has_rows = hidden.shape[1] > 0
        self.latent = (
            normalise(attention.q_a_norm, attention.q_a_proj(hidden)) if has_rows else hidden
        )
        self._whole = attention.q_b_proj(self.latent) if attention.training and has_rows else None

    def of(self, tile: slice) -> Tensor:
        """[B, tile, H, D]"""
        attention, (cos, sin) = self._attention, self.rotation
        heads = attention.q_b_proj(self.latent[:, tile]) if self._whole is None else self._whole
        heads = heads.unflatten(-1, (-1, attention.head_dim))
        return rotate(heads, (cos[:, tile], sin[:, tile]), attention.q_b_norm)


def skipped_modules(attention: nn.Module) -> list[nn.Module]:
    """The modules in a layer whose work is done here, without calling them."""
    names = ("compressor", "indexer", "scorer")
    return [module for name, module in attention.named_modules() if name.endswith(names)]


def attend(
    attention: Any,
    queries: Queries,
    view: View,
    index_rotation: Rotation,
    choose: Callable[..., Tensor] = selection.choose,
) -> Tensor:
    """The input of `o_b_proj`. With no queries it still calls `choose`, which may exchange."""
    (batch, length, _), config = queries.hidden.shape, attention.config
    rows, valid, window = _window(view, length)
    entries, visible, chosen = view.streams.get("compressor"), None, view.chosen
    if entries is not None and chosen is None:
        indexer, rate = attention.compressor.indexer, attention.compressor.compress_rate
        visible = _visible_entries(view, rate)
        # In training, its projections draw for dropout even if every entry is then chosen.
        if indexer is not None and (entries.shape[1] > indexer.index_topk or indexer.training):
            inputs = queries.hidden, queries.latent, index_rotation, view.streams["indexer"]
            visible, chosen = None, choose(indexer, *inputs, visible)

    output: Tensor = queries.latent.new_empty(batch, length, config.o_groups * config.o_lora_rank)
    for tile in selection.tiles(attention, queries.hidden):
        q = queries.of(tile)
        if not tile.start:
            # Under autocast, the cache may be wider than the queries. And it is written in place,
            # so a backward pass needs a copy.
            copy = gradients.wanted(q, rows, entries, attention.sinks)
            rows = rows.to(q.dtype, copy=copy)
            entries = None if entries is None else entries.to(q.dtype, copy=copy)
        tables = (None if table is None else table[:, tile] for table in (window, visible, chosen))
        given: Any = q, rows, entries, attention.sinks, attention.scaling, valid, *tables
        heads = weigh(attention, view.window if view.row_ranges is None else None, *given)
        del q, given
        # Keys are values too, so the output carries their rotation.
        cos, sin = (part[:, tile] for part in queries.rotation)
        groups = _rotated(heads, cos, -sin).reshape(*heads.shape[:2], config.o_groups, -1)
        output[:, tile] = attention.o_a_proj(groups).flatten(2)
        del heads, groups
    return output


def _window(view: View, length: int) -> tuple[Tensor, Tensor | None, Tensor]:
    """The rows that any query sees, which of them are tokens, and each query's range of them."""
    if view.row_ranges is not None:
        return view.rows, view.valid, view.row_ranges
    rows = view.rows[:, max(view.rows.shape[1] - length - view.window + 1, 0) :]
    count = rows.shape[1]
    valid = None if view.valid is None else view.valid[:, view.valid.shape[1] - count :]
    ends = torch.arange(count - length, count, device=rows.device).expand(len(rows), -1) + 1
    reach = view.window if view.offsets is None else (view.offsets + 1).clamp_max(view.window)
    return rows, valid, torch.stack([(ends - reach).clamp_min(0), ends], dim=-1)


def _visible_entries(view: View, rate: int) -> Tensor:
    if view.entry_ranges is not None:
        return view.entry_ranges
    if view.offsets is not None:
        return selection.packed_entries(view.offsets, rate)
    assert view.counts is not None
    return selection.finished_entries(view.counts, rate)


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """In place where it may be, since rope covers only the last eighth of a head."""
    if heads.requires_grad:
        return rotate(heads, (cos, sin))
    turned = heads[..., heads.shape[-1] - cos.shape[-1] :]
    turned.copy_(rotate(turned, (cos, sin)))
    return heads
