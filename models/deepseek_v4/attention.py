"""DeepSeek-V4's attention on the sparse operators, for `patch` and for a split prefill alike.

A query reads only its window and its entries. Queries exist a tile at a time, since they are eight
times as wide as the layer's input.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from . import selection
from .devices import has_attention_kernel
from .norms import Rotation, normalise, rotate


@dataclass(frozen=True)
class View:
    """What S queries in adjacent columns can see."""

    rows: Tensor  # [B, N, D] KV rows that end with the last query's own
    valid: Tensor | None  # [B, N or more] bool, which ends there too; False for padding
    streams: dict[str, Tensor]  # [B, entries, D], in a layer that has a compressor
    counts: Tensor | None  # [B, S + 1] tokens before each query and after the last, likewise


def skipped_modules(attention: nn.Module) -> list[nn.Module]:
    """The modules in a layer whose work is done here, without calling them."""
    names = ("compressor", "indexer", "scorer")
    return [module for name, module in attention.named_modules() if name.endswith(names)]


def attend(
    attention: Any,
    hidden: Tensor,
    rotation: Rotation,
    view: View,
    choose: Callable[..., Tensor] = selection.choose,
) -> Tensor:
    """The input of `o_b_proj`. With no queries it still calls `choose`, which may exchange."""
    (batch, length, _), config = hidden.shape, attention.config
    latent = normalise(attention.q_a_norm, attention.q_a_proj(hidden)) if length else hidden
    shared, per_query = _window(view, length, attention.sliding_window)
    if view.streams:
        shared["entries"] = view.streams["compressor"].flatten(0, 1)
        per_query |= _entries(attention.compressor, hidden, latent, rotation, view, choose)

    output: Tensor = latent.new_empty(batch, length, config.o_groups * config.o_lora_rank)
    for tile in selection.tiles(batch, length):
        cos, sin = (part[:, tile] for part in rotation)
        queries = attention.q_b_proj(latent[:, tile]).unflatten(-1, (-1, attention.head_dim))
        queries = rotate(queries, (cos, sin), attention.q_b_norm)
        # Under autocast, the cache may be wider than the queries.
        shared = {n: t.to(queries.dtype) if t.is_floating_point() else t for n, t in shared.items()}
        tables = {name: table[:, tile].flatten(0, 1) for name, table in per_query.items()}
        operators: Any = ops if has_attention_kernel(queries) else ops.reference
        heads = operators.sparse_attention(
            queries.flatten(0, 1),
            sinks=attention.sinks.detach(),
            scale=attention.scaling,
            **shared,
            **tables,
        )
        # Keys are values too, so the output carries their rotation.
        heads = _rotate_(heads.view(queries.shape), cos, -sin)
        groups = heads.reshape(*heads.shape[:2], config.o_groups, -1)
        output[:, tile] = attention.o_a_proj(groups).flatten(2)
        del queries, heads, groups
    return output


def _window(view: View, length: int, window: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The operator's arguments for the window: those that all queries share, and each one's."""
    rows = view.rows[:, max(view.rows.shape[1] - length - window + 1, 0) :]
    count = rows.shape[1]
    shared = {"kv": rows.flatten(0, 1)}
    if view.valid is not None:
        shared["kv_valid"] = view.valid[:, view.valid.shape[1] - count :].flatten()
    ends = torch.arange(count - length, count, device=rows.device) + 1
    return shared, {"window": selection.flat_ranges((ends - window).clamp_min(0), ends, rows)}


def _entries(
    compressor: Any,
    hidden: Tensor,
    latent: Tensor,
    rotation: Rotation,
    view: View,
    choose: Callable[..., Tensor],
) -> dict[str, Tensor]:
    assert view.counts is not None
    indexer, entries = compressor.indexer, view.streams["compressor"]
    finished = selection.finished_entries(view.counts, compressor.compress_rate)
    if indexer is None or entries.shape[1] <= indexer.index_topk:
        return {"entry_range": selection.flat_ranges(torch.zeros_like(finished), finished, entries)}
    return {"indices": choose(indexer, hidden, latent, rotation, view.streams["indexer"], finished)}


def _rotate_(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """In place, since rope covers only the last eighth of a head."""
    turned = heads[..., heads.shape[-1] - cos.shape[-1] :]
    turned.copy_(rotate(turned, (cos, sin)))
    return heads
