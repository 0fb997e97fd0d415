"""Where a batch's sequences and padding lie."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..bounds import bounds_at, tight


@dataclass(frozen=True)
class Layout:
    """Padding belongs to the sequence before it. In a packed row, what leads is one more."""

    #: [B, cached + new] bool, False for padding. None if there is none.
    valid: Tensor | None = None
    #: [B, new] bool, True where a sequence starts. None if each row is one sequence.
    starts: Tensor | None = None

    def numbers(self) -> Tensor:
        """[B, T] each token's sequence, counted through the batch."""
        assert self.starts is not None
        return (self.starts.flatten().cumsum(0) - 1).view(self.starts.shape).int()

    def bounds(self) -> Tensor:
        assert self.starts is not None
        return tight(bounds_at(self.starts).int())

    def later_starts(self) -> Tensor:
        """[B] True for a row in which a sequence starts after another."""
        assert self.starts is not None
        return (self.starts if self.valid is None else self.starts & self.valid).sum(1) > 1

    def offsets(self) -> Tensor:
        """[B, T] how far each column is from the start of its sequence."""
        assert self.starts is not None
        columns = torch.arange(self.starts.shape[1], device=self.starts.device)
        return columns - self._since_start(columns.expand_as(self.starts))

    def late_padding(self) -> Tensor:
        """[B, cached + new] True for padding that comes after a token of its sequence."""
        assert self.valid is not None
        counts = self.valid.cumsum(1)
        if self.starts is not None:
            counts = counts - self._since_start(counts - self.valid.long())
        return ~self.valid & (counts > 0)

    def gap_ends(self) -> Tensor:
        """[B, cached + new - 1] True for such padding where its sequence then goes on."""
        assert self.valid is not None
        follows = self.valid if self.starts is None else self.valid & ~self.starts
        return self.late_padding()[:, :-1] & follows[:, 1:]

    def positions(self) -> Tensor:
        """[B, cached + new] the position ids that tokens have without the gaps before them."""
        if self.valid is None:
            return self.offsets()
        skipped = self.late_padding().cumsum(1)
        if self.starts is None:
            columns = torch.arange(skipped.shape[1], device=skipped.device)
            return columns - skipped * self.valid
        return self.offsets() - (skipped - self._since_start(skipped)) * self.valid

    def _since_start(self, rising: Tensor) -> Tensor:
        """What `rising` was at the start of each column's sequence."""
        assert self.starts is not None
        return (rising * self.starts).cummax(1).values
