"""The tokens of a batch whose sequences grow at different rates."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


class Answers:
    """The new tokens of each sequence."""

    def __init__(self, prompts: Tensor, config: Any) -> None:
        ends = config.eos_token_id or []
        self.prompts, self._limit = prompts, int(config.max_new_tokens)
        self._pad = (*ends, 0)[0] if config.pad_token_id is None else config.pad_token_id
        self._ends = prompts.new_tensor(ends, dtype=torch.long)
        self.tokens = prompts.new_zeros((len(prompts), 0), dtype=torch.long)
        self.lengths = self.tokens.new_zeros(len(prompts))
        self.done = torch.zeros_like(self.lengths, dtype=torch.bool)

    def extend(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """Append up to `counts[b]` of row b's tokens, and return how many were taken."""
        offsets = torch.arange(tokens.shape[1], device=tokens.device)
        places = self.lengths[:, None] + offsets
        is_end = torch.isin(tokens, self._ends)
        after_end = is_end.cumsum(1) > is_end.long()
        taken = (offsets < counts) & (places < self._limit) & ~after_end & ~self.done[:, None]
        self.lengths += taken.sum(1)
        growth = int(self.lengths.max()) - self.tokens.shape[1]
        room = self.tokens.new_full((len(tokens), growth), self._pad)
        self.tokens = torch.cat([self.tokens, room], dim=1)
        self.tokens[taken.nonzero()[:, 0], places[taken]] = tokens[taken]
        self.done |= (taken & is_end).any(1) | (self.lengths == self._limit)
        return taken.sum(1)

    def histories(self, drafts: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each row that would go on after its drafts, and its [1, length] tokens up to there."""
        is_over = self.done | torch.isin(drafts, self._ends).any(1)
        is_over |= self.lengths + drafts.shape[1] >= self._limit
        lengths = self.lengths.tolist()
        for row in (~is_over).nonzero()[:, 0].tolist():
            parts = self.prompts[row], self.tokens[row, : lengths[row]], drafts[row]
            yield row, torch.cat(parts)[None]
