"""Giving a model on the meta device its share of a checkpoint's weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..linear.experts import WholeExperts
from ..linear.packed import PackedLinear
from ..linear.stacks import rooms_for
from .matching import STACKS
from .weight import Weight


@dataclass(frozen=True)
class Cut:
    """The `rank`-th of `size` shares along `dim`: of each section, if several lie there."""

    dim: int
    rank: int
    size: int
    sections: Sequence[int] | None = None

    def spans(self, length: int) -> list[tuple[int, int]]:
        """The start and length of each run that is kept, out of `length`."""
        spans, start = [], 0
        for section in self.sections or [length]:
            share = section // self.size
            spans.append((start + self.rank * share, share))
            start += section
        return spans


_WHOLE = Cut(0, 0, 1)


def fill(
    model: nn.Module,
    weights: Mapping[str, Weight],
    cuts: Mapping[str, Cut],
    device: torch.device,
    advance: Callable[[int], object] = lambda size: None,
) -> None:
    """Allocate every tensor, then read each in turn. `advance` is given its bytes."""
    # Allocating between reads would leave the heap full of holes where their tiles were.
    for tensor, names in _allocate(model, device):
        path, _, leaf = names[0].rpartition(".")
        module = model.get_submodule(path)
        if isinstance(module, PackedLinear) and leaf != "bias":
            if leaf == "codes":
                name = f"{path}.weight"
                _fill_packed(module, weights[name], cuts.get(name, _WHOLE))
        elif leaf in STACKS:
            _fill_stack(tensor, names[0], weights, cuts.get(names[0]))
        else:
            weight = next(weights[name] for name in names if name in weights)
            _copy(weight, tensor, cuts.get(names[0], _WHOLE))
        advance(tensor.nbytes)


def held_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in set(model.state_dict(keep_vars=True).values()))


def _allocate(model: nn.Module, device: torch.device) -> list[tuple[Tensor, list[str]]]:
    """Each new tensor with its names, of which a tied one has several."""
    tied: dict[Tensor, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        tied.setdefault(tensor, []).append(name)
    allocated, rooms = [], dict[Tensor, Tensor]()
    for module in model.modules() if device.type != "cpu" else ():
        if isinstance(module, WholeExperts):
            rooms.update(rooms_for(module.stackable(), device))
    for empty, names in tied.items():
        if (tensor := rooms.get(empty)) is None:
            tensor = torch.empty(empty.shape, dtype=empty.dtype, device=device)
        if isinstance(empty, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=False)
        for name in names:
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, tensor)
        allocated.append((tensor, names))
    return allocated


def _copy(weight: Weight, target: Tensor, cut: Cut) -> None:
    offset = 0
    for start, length in cut.spans(weight.shape[cut.dim]):
        weight.copy_to(target.narrow(cut.dim, offset, length), *_corner(cut, start))
        offset += length


def _fill_packed(linear: PackedLinear, weight: Weight, cut: Cut) -> None:
    [(start, _)] = cut.spans(weight.shape[cut.dim])
    weight.copy_packed_to(linear, *_corner(cut, start))


def _fill_stack(stack: Tensor, name: str, weights: Mapping[str, Weight], cut: Cut | None) -> None:
    module, _, leaf = name.rpartition(".")
    cut = Cut(cut.dim - 1, cut.rank, cut.size) if cut else _WHOLE
    for number, expert in enumerate(stack):
        for matrix, target in zip(STACKS[leaf], expert.chunk(len(STACKS[leaf])), strict=True):
            _copy(weights[f"{module}.{number}.{matrix}.weight"], target, cut)


def _corner(cut: Cut, start: int) -> tuple[int, int]:
    return {0: (start, 0), 1: (0, start)}[cut.dim]
