"""What a patched decoder hands its attention layers in the place of a [tokens, tokens] mask."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..patching.branches import Branches


@dataclass(frozen=True)
class Reach:
    """Which keys each query sees, of those up to its own. The last key is the last query's."""

    #: [B, at least the keys] False for padding. It ends with the last key.
    valid: Tensor | None = None
    #: The bounds of packed sequences, through the batch's rows.
    bounds: Tensor | None = None
    window: int | None = None
    #: How many of the rows that a static cache returns are in use.
    used: int | None = None
    #: transformers' mask for Qwen4's indexer: how many tokens come before each column.
    counts: Tensor | None = None
    #: Those of a row that holds a trunk and its branches. `counts` then ends with the trunk.
    branches: Branches | None = None

    def dense(self, batch: int, queries: int, keys: int, device: torch.device) -> Tensor:
        """[B or 1, 1, queries, keys]"""
        sees = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
        if self.window is not None:
            sees = sees.triu(keys - queries - self.window + 1)
        if self.valid is not None:
            sees = sees & self.valid[:, None, None, -keys:].to(
                device, non_blocking=self.valid.is_cpu
            )
        if self.bounds is not None:
            places = torch.arange(batch * keys, dtype=self.bounds.dtype, device=device)
            numbers = torch.searchsorted(self.bounds.to(device), places, right=True)
            sees = sees & (numbers.view(batch, 1, keys, 1) == numbers.view(batch, 1, 1, keys))
        return sees
