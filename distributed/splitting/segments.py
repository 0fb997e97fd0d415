"""One forward's [batch, tokens] rectangle, cut along its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..backward_pass import refuse_gradients
from ..collectives import all_gather_uneven
from ..plan import cut, pieces_by_rank, plan_prefill
from .splits import choose_split


@dataclass(frozen=True)
class Piece:
    """The new tokens from `start` to `end`, which are the `index`-th piece in sequence order."""

    index: int
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


class Segments:
    """Moves rows between the CP ranks. Tokens run along dimension 1 unless a `dim` says otherwise.

    Padding is cut like any token, so each sequence of a batch has the same pieces.
    """

    def __init__(self, length: int, group: ProcessGroup, split: str) -> None:
        self.length = length
        self.group = group
        split = choose_split([length], group.size(), split)
        self.plan = plan_prefill([length], [0], group.size(), group.rank(), split)
        self._owned = pieces_by_rank(group.size(), split)
        count = sum(map(len, self._owned))
        self.bounds: list[int] = cut(torch.tensor([length], device="cpu"), count)[0].tolist()
        self.pieces = [Piece(i, self.bounds[i], self.bounds[i + 1]) for i in range(count)]
        self.mine = [self.pieces[i] for i in self._owned[group.rank()]]
        self.rows = len(self.plan.rows)

    def shard(self, whole: Tensor, dim: int = 1) -> Tensor:
        """This rank's rows. transformers cannot run on none, so an empty rank gets a dummy row."""
        return self.plan.shard(whole, dim) if self.rows else whole.narrow(dim, 0, 1)

    def split(self, local: Tensor) -> Sequence[Tensor]:
        """The rows of each piece in `mine`, without any dummy row."""
        return local[:, : self.rows].split_with_sizes([piece.size for piece in self.mine], dim=1)

    def gather(self, local: Tensor) -> Tensor:
        """Every rank's rows, in order."""
        sizes = [piece.size for piece in self.pieces]
        return torch.cat(self.exchange(self.split(local), sizes), dim=1)

    def gather_last(self, local: Tensor, count: int) -> Tensor:
        """The last `count` rows of the whole, or all of them if `count` is 0."""
        first = max(self.length - count, 0) if count else 0
        sizes = [max(piece.end - max(piece.start, first), 0) for piece in self.pieces]
        return torch.cat(self._exchange_ends(local, sizes), dim=1)

    def halos(self, local: Tensor, count: int) -> list[Tensor]:
        """The last `count` rows of every piece, or all that it has."""
        return self._exchange_ends(local, [min(piece.size, count) for piece in self.pieces])

    def exchange(self, parts: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        """Give a tensor for each piece in `mine` and get one for every piece, of `sizes` rows."""
        refuse_gradients(*parts)  # A hook can ask for them after the forward has begun.
        totals = [sum(sizes[i] for i in indices) for indices in self._owned]
        by_rank = all_gather_uneven(torch.cat(tuple(parts), dim=1), totals, self.group, dim=1)
        by_piece: dict[int, Tensor] = {}
        for rows, indices in zip(by_rank, self._owned, strict=True):
            received = rows.split_with_sizes([sizes[i] for i in indices], dim=1)
            by_piece.update(zip(indices, received, strict=True))
        return [by_piece[piece.index] for piece in self.pieces]

    def _exchange_ends(self, local: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        parts = zip(self.mine, self.split(local), strict=True)
        ends = [rows[:, piece.size - sizes[piece.index] :] for piece, rows in parts]
        return self.exchange(ends, sizes)
