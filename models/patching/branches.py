"""One row that holds the end of a text, its trunk, and then branches that each continue the text.

Nothing passes between layers but the row, so this works under checkpointing too. A cache, if there
is one, has the text before the trunk, and is of no use afterwards.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from ..bounds import tight


@dataclass(frozen=True)
class Branches:
    """It is what the layers get as their mask."""

    #: The tokens of the whole text, and how many of them lead the row.
    text: int
    trunk: int
    sizes: tuple[int, ...]
    #: [branches + 1] int32, counted from the end of the trunk, on the tokens' device.
    bounds: Tensor

    @classmethod
    def of(cls, text: int, trunk: int, sizes: Sequence[int], device: torch.device) -> "Branches":
        """No branch is empty."""
        bounds = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32)
        return cls(text, trunk, tuple(sizes), tight(bounds.to(device, non_blocking=True)))

    def beside(self, tensor: Tensor) -> "Branches":
        """For a layer that may be on another device than the tokens."""
        return replace(self, bounds=tight(self.bounds.to(tensor.device)))

    def bool(self) -> Tensor:
        """Qwen4's decoder asks its mask which columns are tokens. All are."""
        return torch.tensor(True)

    def cut(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """The trunk's columns of a [1, T, ...] row, and all the branches'."""
        trunk, branches = row.split_with_sizes([self.trunk, row.shape[1] - self.trunk], 1)
        return trunk, branches

    def each(self, branches: Tensor) -> Sequence[Tensor]:
        return branches.split_with_sizes(self.sizes, 1)

    def led_in(self, row: Tensor, count: int) -> Tensor:
        """Each branch of a row that ends with them, after the `count` columns before the first."""
        own, bounds = sum(self.sizes), self.bounds.to(row.device)
        places = torch.arange(own + count * len(self.sizes), device=row.device)
        starts = bounds + count * torch.arange(len(bounds), device=row.device)
        numbers = torch.searchsorted(starts[1:], places, right=True)
        offsets = places - starts[numbers]
        return row[:, -(count + own) :].index_select(
            1, offsets + bounds[numbers] * (offsets >= count)
        )

    def each_led_in(self, row: Tensor, count: int) -> Sequence[Tensor]:
        return self.led_in(row, count).split_with_sizes([count + size for size in self.sizes], 1)

    def numbers(self) -> Tensor:
        """[the branches' tokens] the branch of each."""
        places = torch.arange(sum(self.sizes), dtype=torch.int32, device=self.bounds.device)
        return torch.searchsorted(self.bounds[1:], places, right=True)

    def positions(self) -> Tensor:
        """[the branches' tokens] the position of each."""
        places = torch.arange(sum(self.sizes), device=self.bounds.device)
        return places - self.bounds[self.numbers()] + self.text


def in_turn(shared: Tensor, own: Sequence[Tensor]) -> Iterator[Tensor]:
    """`cat([shared, each], 1)` for each, in the same memory, so one ends when the next begins."""
    memory = torch.cat([shared, max(own, key=lambda each: each.shape[1])], 1).detach()
    for each in own:
        end = shared.shape[1] + each.shape[1]
        memory[:, shared.shape[1] : end] = each.detach()
        yield memory[:, :end]
