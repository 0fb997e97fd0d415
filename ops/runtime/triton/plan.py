"""The launches of one call, as plain data. An operator's triton/launches.py fills in a `Plan`."""

import ctypes
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..library.abi import DTYPE_CODES

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
#: Kernels are compiled for whether each address, size and stride is a multiple of this.
ALIGNMENT = 16
_SCRATCH_ALIGNMENT = 256
#: In the place of a field's name.
WORKSPACE = ""


class Chip(NamedTuple):
    architecture: int
    multiprocessors: int
    #: Of one block.
    most_shared_bytes: int


class Count(int):
    """A number that changes from call to call, so that no kernel is compiled for its value."""


@dataclass(frozen=True)
class View:
    """A tensor, `offset` bytes into a field of the call's struct or into the workspace."""

    field: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    #: The field's address, modulo ALIGNMENT.
    phase: int = 0
    offset: int = 0

    def from_row(self, row: int) -> "View":
        return replace(self, offset=self.offset + row * self.stride[0] * self.dtype.itemsize)


Argument = View | int | float | str | None


class Launch(NamedTuple):
    #: A function in the kernels.py beside the planner.
    kernel: str
    blocks: int
    warps: int
    stages: int
    #: For each thread. Without a number, ptxas may spill a few to fit one more block.
    registers: int | None
    #: One that is left out is None.
    arguments: dict[str, Argument]

    def value(self, parameter: str) -> Argument:
        """A parameter such as x_stride1 gets that stride of the tensor x."""
        name, is_stride, axis = parameter.partition("_stride")
        value = self.arguments.get(name)
        return value.stride[int(axis)] if is_stride and isinstance(value, View) else value


class Plan:
    """It knows no address, so it serves every call with the same sizes, strides and options."""

    def __init__(self, args: ctypes.Structure, chip: Chip) -> None:
        self._args, self.chip = args, chip
        self.launches: list[Launch] = []
        self.workspace_bytes = 0

    def has(self, field: str) -> bool:
        return bool(getattr(self._args, field).dtype)

    def tensor(self, field: str) -> View:
        view = getattr(self._args, field)
        phase = (view.data or 0) % ALIGNMENT
        return View(field, _DTYPES[view.dtype], tuple(view.shape), tuple(view.stride), phase)

    def scratch(self, dtype: torch.dtype, rows: int, columns: int = 1) -> View:
        view = View(WORKSPACE, dtype, (rows, columns), (columns, 1), offset=self.workspace_bytes)
        self.workspace_bytes += round_up(rows * columns * dtype.itemsize, _SCRATCH_ALIGNMENT)
        return view

    def launch(
        self,
        kernel: str,
        blocks: int,
        warps: int,
        stages: int = 1,
        registers: int | None = None,
        /,
        **arguments: Argument,
    ) -> None:
        if blocks:
            self.launches.append(Launch(kernel, blocks, warps, stages, registers, arguments))


def blocks_in(size: int, block: int) -> int:
    return -(-size // block)


def round_up(size: int, block: int) -> int:
    return blocks_in(size, block) * block


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
