"""A full-attention layer on this rank's rows: all keys and values are gathered, queries stay."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.bias import causal_lower_right
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb, repeat_kv

from ....models.qwen3_5.attend import QUERY_TILE
from ..family import Prefill


class SplitFullAttention:
    """Stands in for the forward of every Qwen3_5Attention during one prefill."""

    def __init__(self, prefill: Prefill) -> None:
        self._prefill = prefill
        self._has_padding = not prefill.valid.all()

    def forward(
        self,
        attention: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        **unused: object,
    ) -> tuple[Tensor, None]:
        segments, size = self._prefill.segments, attention.head_dim
        queries, gate = attention.q_proj(hidden_states).unflatten(-1, (-1, 2, size)).unbind(-2)
        keys = attention.k_proj(hidden_states).unflatten(-1, (-1, size))
        values = attention.v_proj(hidden_states).unflatten(-1, (-1, size))
        queries, keys = apply_rotary_pos_emb(  # type: ignore[no-untyped-call]
            attention.q_norm(queries), attention.k_norm(keys), *position_embeddings, unsqueeze_dim=2
        )
        keys, values = segments.gather(torch.cat([keys, values], 2)).transpose(1, 2).chunk(2, 1)
        keys, values = self._prefill.cache.update(keys, values, attention.layer_idx)
        if not segments.rows:
            # With TP the projection ends in an exchange, for which every rank checks in.
            return attention.o_proj(torch.zeros_like(gate).flatten(2)), None

        is_grouped = _fuses_grouped_heads(queries.transpose(1, 2), keys, values, self._has_padding)
        if not is_grouped:
            group = attention.num_key_value_groups
            keys, values = repeat_kv(keys, group), repeat_kv(values, group)
        tiles = []
        for piece, rows in zip(segments.mine, segments.split(queries), strict=True):
            for start in range(0, piece.size, QUERY_TILE):
                tile = rows[:, start : start + QUERY_TILE].transpose(1, 2)
                end = self._prefill.past + piece.start + start + tile.shape[2]
                heads = F.scaled_dot_product_attention(
                    tile,
                    keys[:, :, :end],
                    values[:, :, :end],
                    self._mask(tile.shape[2], end),
                    scale=attention.scaling,
                    enable_gqa=is_grouped,
                )
                tiles.append(heads.transpose(1, 2))
        return attention.o_proj((torch.cat(tiles, dim=1) * gate.sigmoid()).flatten(2)), None

    def _mask(self, queries: int, keys: int) -> Tensor:
        """For queries that end where the keys do."""
        if not self._has_padding:
            return causal_lower_right(queries, keys)
        valid = self._prefill.valid
        return valid.new_ones(queries, keys).tril(keys - queries) & valid[:, None, None, :keys]


def _fuses_grouped_heads(queries: Tensor, keys: Tensor, values: Tensor, has_mask: bool) -> bool:
    """Where it does not, SDPA falls back to its plain kernel, which stores every score.

    Flash attention takes grouped heads, but no mask beyond the causal one. The memory-efficient
    kernel takes a mask, but grouped heads only in the newest torch. The CPU's takes both.
    """
    if queries.is_cpu:
        return True
    call = SDPAParams(queries, keys, values, None, 0.0, False, True)
    return not has_mask and can_use_flash_attention(call)
