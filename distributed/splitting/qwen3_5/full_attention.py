"""A full-attention layer on this rank's rows: all keys and values are gathered, queries stay."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.bias import causal_lower_right

from ....models.growing import extend
from ....models.qwen3_5.attend import attend, query_tile
from ....models.qwen3_5.attention_layer import run_attention
from ....models.qwen3_5.reach import Reach
from ..family import Prefill


class SplitFullAttention:
    """Stands in for the forward of every full-attention layer during one prefill."""

    def __init__(self, prefill: Prefill) -> None:
        self._prefill = prefill
        self._has_padding = not prefill.valid.all()

    def forward(
        self, attention: Any, hidden_states: Tensor, position_embeddings: Any, **unused: object
    ) -> tuple[Tensor, None]:
        return run_attention(attention, hidden_states, position_embeddings, self._attend), None

    def _attend(self, attention: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        prefill, segments, index = self._prefill, self._prefill.segments, attention.layer_idx
        # A sliding window has dropped the columns before this one.
        _, first = prefill.cache.get_mask_sizes(segments.length, index)
        new = segments.gather(torch.cat([k, v], 2)).transpose(1, 2).chunk(2, 1)
        k, v = (each.transpose(1, 2) for each in extend(prefill.cache, index, *new))
        parts = []
        for piece, rows in zip(segments.mine, segments.split(q), strict=True):
            end = prefill.past + piece.end
            valid = prefill.valid[:, first:end] if self._has_padding else None
            seen = k[:, : end - first], v[:, : end - first]
            parts += [attend_to_end(attention, rows, *seen, valid)] if piece.size else []
        first_part, *others = parts or [torch.zeros_like(q)]
        return torch.cat(parts, 1) if others else first_part


def window_of(attention: Any) -> int | None:
    return getattr(attention, "sliding_window", None)


def attend_to_end(attention: Any, q: Tensor, k: Tensor, v: Tensor, valid: Tensor | None) -> Tensor:
    """For [B, T, H, D] queries that end where the keys do."""
    reach = Reach(valid, None, window_of(attention))
    return (attend if _is_on_host(q) else _attend_without_waiting)(attention, q, k, v, reach)


def _is_on_host(q: Tensor) -> bool:
    return q.is_cpu


def _attend_without_waiting(
    attention: Any, q: Tensor, k: Tensor, v: Tensor, reach: Reach
) -> Tensor:
    """On an accelerator. This reads no value of the mask on the host."""
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    has_mask = reach.valid is not None or reach.window is not None
    # Flash attention takes grouped heads, but no mask beyond the causal one. The memory-efficient
    # kernel takes a mask, but grouped heads only in the newest torch. The third stores every score.
    call = SDPAParams(q, k, v, None, 0.0, False, True)
    if not (is_grouped := not has_mask and can_use_flash_attention(call)):
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    tiles, end = [], k.shape[2] - q.shape[2]
    for tile in torch.split(q, query_tile(q), 2):
        end += (count := tile.shape[2])
        if has_mask:
            valid = None if reach.valid is None else reach.valid[:, :end]
            mask = Reach(valid, None, reach.window).dense(len(q), count, end, q.device)
        else:
            mask = causal_lower_right(count, end)
        heads = F.scaled_dot_product_attention(
            tile, k[:, :, :end], v[:, :, :end], mask, scale=attention.scaling, enable_gqa=is_grouped
        )
        tiles.append(heads.transpose(1, 2))
    return torch.cat(tiles, 1)
