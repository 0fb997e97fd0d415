"""The local half of an attention layer: this rank's queries read what they can see.

Queries go in tiles. A tile reads its own window of KV rows and the compressed entries finished
before its end, so a rank's work and memory do not grow with the square of its rows.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import build_selection_mask
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    apply_rotary_pos_emb,
    select_compression_indices,
)

from ..family import Prefill
from .exchange import CacheWriter, Context, Rotation

# Twice V4's window. A tile scores each query against all of the tile's rows, so larger tiles waste
# more on masked keys; smaller ones pay more for launches.
_QUERY_TILE = 256


@dataclass(frozen=True)
class _Tile:
    start: int  # among the new columns
    end: int
    rows: slice  # among this rank's rows
    piece: int  # among this rank's pieces
    rows_after: int  # in that piece
    window_mask: Tensor  # [B, queries, keys] bool, for keys that end with the tile's last row


class SplitAttention:
    """Stands in for the forward of every DeepseekV4Attention during one prefill."""

    def __init__(self, decoder: Any, prefill: Prefill) -> None:
        self._past = prefill.past
        self._writer = CacheWriter(decoder, prefill)
        self._tiles = _tiles(prefill, decoder.config.sliding_window)

    def forward(
        self,
        attention: Any,
        hidden_states: Tensor,
        position_embeddings: dict[str, Rotation],
        **unused: object,
    ) -> tuple[Tensor, None]:
        cos, sin = position_embeddings[attention.rope_layer_type]
        context = self._writer.write(attention, hidden_states, (cos, sin))
        if not self._tiles:
            # With TP the projection ends in an exchange, for which every rank checks in.
            width = attention.config.o_groups * attention.config.o_lora_rank
            return attention.o_b_proj(hidden_states.new_zeros(len(hidden_states), 1, width)), None
        outputs = []
        for tile in self._tiles:
            rotation = cos[:, tile.rows], sin[:, tile.rows]
            outputs.append(
                self._attend(attention, hidden_states[:, tile.rows], rotation, context, tile)
            )
        return attention.o_b_proj(torch.cat(outputs, dim=1)), None

    def _attend(
        self, attention: Any, hidden: Tensor, rotation: Rotation, context: Context, tile: _Tile
    ) -> Tensor:
        latent = attention.q_a_norm(attention.q_a_proj(hidden))
        queries = attention.q_b_proj(latent).unflatten(-1, (-1, attention.head_dim))
        queries = apply_rotary_pos_emb(attention.q_b_norm(queries), *rotation, unsqueeze_dim=2)

        window, mask = context.windows[tile.piece], tile.window_mask
        end = window.shape[1] - tile.rows_after
        keys = window[:, end - mask.shape[-1] : end]
        if attention.compressor is not None:
            seen = self._seen_entries(attention.compressor, hidden, latent, rotation, context, tile)
            keys = torch.cat([keys, context.streams["compressor"][:, : seen.shape[-1]]], dim=1)
            mask = torch.cat([mask, seen], dim=-1)
        heads = _attention_with_sinks(queries, keys, mask, attention.sinks, attention.scaling)
        # Keys are values too, so the output carries their rotation.
        heads = apply_rotary_pos_emb(heads, rotation[0], -rotation[1], unsqueeze_dim=2)
        groups = heads.reshape(*hidden.shape[:2], attention.config.o_groups, -1)
        projected: Tensor = attention.o_a_proj(groups)
        return projected.flatten(2)

    def _seen_entries(
        self,
        compressor: Any,
        hidden: Tensor,
        latent: Tensor,
        rotation: Rotation,
        context: Context,
        tile: _Tile,
    ) -> Tensor:
        """[B, queries, entries] bool, over the entries that can be finished by the tile's end."""
        rate: int = compressor.compress_rate
        indexer = compressor.indexer
        width = (self._past + tile.end) // rate
        counts: Tensor = self._writer.counts[:, tile.start : tile.end + 1]
        if indexer is None or width <= indexer.index_topk:
            finished = counts[:, 1:].masked_fill(counts.diff(dim=1) == 0, 0) // rate
            return torch.arange(width, device=hidden.device) < finished[..., None]

        queries = indexer.q_b_proj(latent).unflatten(-1, (-1, indexer.head_dim))
        queries = apply_rotary_pos_emb(queries, *rotation, unsqueeze_dim=2)
        index_keys = context.streams["indexer"]
        scores = _index_scores(indexer.scorer, queries, index_keys[:, :width], hidden)
        # The scorer's ReLU gives exact ties, and how topk breaks them depends on the row's width.
        scores = F.pad(scores, (0, index_keys.shape[1] - width))
        chosen = select_compression_indices(scores, counts, indexer.index_topk, rate)
        return build_selection_mask(chosen, width)


def _attention_with_sinks(
    queries: Tensor, keys: Tensor, mask: Tensor, sinks: Tensor, scale: float
) -> Tensor:
    """[B, S, H, D] queries over [B, T, D] keys, which all heads share and which are the values.

    The sink is one more key, with a zero value. A padding row sees only that, and gives zeros.
    """
    keys = F.pad(keys, (0, 0, 0, 1))
    scores = _dot_each(queries, keys).float()
    bias = scores.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
    torch.add(F.pad(bias, (0, 1))[:, :, None], scores, alpha=scale, out=scores)
    scores[..., -1] = sinks
    weights = scores.softmax(-1).to(keys.dtype)
    return (weights.flatten(1, 2) @ keys).view(queries.shape)


def _index_scores(scorer: Any, queries: Tensor, keys: Tensor, hidden: Tensor) -> Tensor:
    """What the stock scorer gives, as two products, without its passes over [B, S, H, T]."""
    per_head: Tensor = _dot_each(queries.float(), keys.float()).relu_()
    scale = scorer.weights_scaling * scorer.softmax_scale
    weights: Tensor = scorer.weights_proj(hidden).float() * scale
    return (weights[:, :, None] @ per_head)[:, :, 0]


def _dot_each(queries: Tensor, keys: Tensor) -> Tensor:
    """[B, S, H, T] products. Heads share the keys, so all of them make one matrix product."""
    return (queries.flatten(1, 2) @ keys.mT).view(*queries.shape[:3], -1)


def _tiles(prefill: Prefill, window: int) -> list[_Tile]:
    tiles, first_row = [], 0
    for index, piece in enumerate(prefill.segments.mine):
        for start in range(piece.start, piece.end, _QUERY_TILE):
            end = min(start + _QUERY_TILE, piece.end)
            mask = _window_mask(prefill.valid, prefill.past + start, prefill.past + end, window)
            rows = slice(first_row, first_row + end - start)
            tiles.append(_Tile(start, end, rows, index, piece.end - end, mask))
            first_row = rows.stop
    return tiles


def _window_mask(valid: Tensor, start: int, end: int, window: int) -> Tensor:
    first_key = max(start - window + 1, 0)
    columns = torch.arange(first_key, end, device=valid.device)
    distance = columns[start - first_key :, None] - columns
    return (distance >= 0) & (distance < window) & valid[:, None, first_key:end]
