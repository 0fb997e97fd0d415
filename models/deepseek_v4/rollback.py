"""Takes rejected drafts out of a cache, a different number from each sequence.

transformers' `crop` removes the same number from all. Masking the rest would not do, because the
sliding window counts masked columns too. So each row is shifted to end at the last column again,
and the batch stays left-padded.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache


def roll_back(cache: Cache, rejected: Tensor, columns: int) -> None:
    """Undo the last `rejected[b]` tokens of sequence b, all of which the last forward added.

    `columns` is the batch's new width: the length of its longest sequence.
    """
    layer: Any
    for layer in cache.layers:
        kept = min(columns, layer.sliding_window - 1)
        rows = torch.arange(-kept, 0, device=rejected.device) + layer.keys.shape[2]
        # Rows before the first are padding, so they may hold anything.
        rows = (rows - rejected[:, None]).clamp_min(0)
        layer.keys = layer.values = layer.keys.take_along_dim(rows[:, None, :, None], dim=2)
        layer.cumulative_length = columns

        for name in getattr(layer, "compression_tails", ()):
            rate, counts, groups = layer.compression_history.pop(name)[-1]
            layer.compression_tails[name] = _tail(groups, counts, counts[:, -1] - rejected, rate)
            # Entries are indexed by token, so they do not move. Stale ones are masked.
            layer.compressed_states[name] = layer.compressed_states[name][:, : -(-columns // rate)]


def _tail(groups: Tensor, counts: Tensor, count: Tensor, rate: int) -> Tensor:
    """The compressor's tail as it was when each sequence had `count` tokens."""
    group = count // rate - counts[:, 0] // rate
    tail = groups[torch.arange(len(group), device=group.device), group]
    slots = torch.arange(rate - tail.shape[1], rate, device=tail.device)
    return tail.masked_fill((slots >= count[:, None] % rate)[..., None], 0)
