"""One weight of a checkpoint: its checks, and copying a part of it, packed or dequantized."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...ops.linear import reference
from ..linear.packed import BLOCKS, FP4, FP8, Format, PackedLinear, Shape
from .shards import Stored

#: Values that are read at a time. This bounds what loading needs beyond the weights themselves.
_TILE = 1 << 20
_CODES = {torch.float8_e4m3fn: FP8, torch.int8: FP4, torch.uint8: FP4}
_E8M0 = (torch.float8_e8m0fnu, torch.uint8)


@dataclass(frozen=True)
class Weight:
    """The rows of `values` from `first_row` on. `shape` counts values, not bytes."""

    shape: Shape
    values: Stored
    scales: Stored | None = None
    format: Format | None = None
    first_row: int = 0

    def matrices(self, index: int, count: int) -> list["Weight"]:
        """One entry of a stack, in `count` equal runs of rows."""
        rows, columns = self.shape[1] // count, self.shape[2]
        values, scales = self.values.matrix(index), self.scales and self.scales.matrix(index)
        whole = Weight((rows, columns), values, scales, self.format)
        return [replace(whole, first_row=part * rows) for part in range(count)]

    @property
    def packed_format(self) -> Format | None:
        """The format, provided that the kernel reads it and the weight starts with a block."""
        format = self.format
        fits = format and format.has_kernel() and self.first_row % format.block[0] == 0
        return format if fits else None

    def copy_to(self, target: Tensor, row: int = 0, column: int = 0) -> None:
        """Fill `target` with the values from this row and column on."""
        for start, stop in _tiles(len(target), self.shape):
            first, last = (self.first_row + row + end for end in (start, stop))
            tile = self._dequantized(first, last) if self.format else self.values.read(first, last)
            target[start:stop] = tile.narrow(1, column, target.shape[1]) if tile.ndim > 1 else tile

    def copy_packed_to(self, linear: PackedLinear, row: int = 0, column: int = 0) -> None:
        """Likewise, from the corner of a block."""
        assert self.scales and self.format == linear.format
        row, (height, width) = self.first_row + row, linear.format.block
        codes = Weight(self.values.shape, replace(self.values, dtype=torch.uint8))
        codes.copy_to(linear.codes, row, column // linear.format.values_a_byte)
        scales = linear.scales.view(linear.format.scales)
        rows = self._scales(row // height, row // height + len(scales))
        scales.copy_(rows.narrow(1, column // width, scales.shape[1]))

    def equals(self, other: "Weight") -> bool:
        """Whether two weights of one shape that are not quantized hold the same values."""
        return all(
            self.values.read(*tile).double().equal(other.values.read(*tile).double())
            for tile in _tiles(self.shape[0], self.shape)
        )

    def checksum(self, seed: int) -> int:
        """Of all of a vector, and of a matrix's middle row with its scales."""
        if len(self.shape) == 1:
            return self.values.checksum(0, self.shape[0], seed)
        row = self.first_row + self.shape[0] // 2
        if self.scales and self.format:
            block = row // self.format.block[0]
            seed = self.scales.checksum(block, block + 1, seed)
        return self.values.checksum(row, row + 1, seed)

    def _scales(self, start: int, stop: int) -> Tensor:
        assert self.scales
        scales = self.scales.read(start, stop)
        return scales.view(torch.uint8) if scales.dtype in _E8M0 else scales.float()

    def _dequantized(self, start: int, stop: int) -> Tensor:
        assert self.format
        codes, (height, width) = self.values.read(start, stop), self.format.block
        if self.format.codes == FP4:
            return reference.unpack(codes, self._scales(start, stop), torch.float32)
        scales = self._scales(start // height, -(-stop // height))
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu).float()
        rows = torch.arange(start, stop, device="cpu") // height - start // height
        spread = scales[rows].repeat_interleave(min(width, codes.shape[1]), 1)
        return codes.float().mul_(spread[:, : codes.shape[1]])


def scale_names(name: str) -> tuple[str, str]:
    """DeepSeek's name for the scales of a weight, and transformers'."""
    return f"{name.removesuffix('.weight')}.scale", f"{name}_scale_inv"


def checked_weight(
    values: Stored, like: Tensor, stored: Mapping[str, Stored], fp8_block: tuple[int, int] | None
) -> Weight:
    """The weight, provided that it can fill `like`. `fp8_block` is the config's, if it has one."""
    shape, name = tuple(like.shape), values.name
    if not (like.is_floating_point() and like.ndim in (2, 3) and values.dtype in _CODES):
        is_float = values.dtype.is_floating_point
        if is_float != like.is_floating_point() or (is_float and values.dtype.itemsize == 1):
            kind = "floats of 16 bits or more" if like.is_floating_point() else "integers"
            raise ValueError(f"{name} is {values.dtype}, expected {kind}")
        _require_shape(values, shape)
        return Weight(shape, values)

    scales = next((stored[each] for each in scale_names(name) if each in stored), None)
    if scales is None:
        raise ValueError(f"{name} is {values.dtype}, but has no {' or '.join(scale_names(name))}")
    is_e8m0, codes = scales.dtype in _E8M0, _CODES[values.dtype]
    if not is_e8m0 and not (scales.dtype.is_floating_point and scales.dtype.itemsize > 1):
        raise ValueError(f"{scales.name} is {scales.dtype}, expected E8M0 or wider floats")
    format = Format(codes, torch.uint8 if is_e8m0 else torch.float32, BLOCKS[codes])
    if codes == FP8:
        format = replace(format, block=fp8_block or _block_of(scales.shape, shape, format))
    _require_shape(values, format.codes_shape(shape))
    _require_shape(scales, format.scales_shape(shape))
    return Weight(shape, values, scales, format)


def _block_of(grid: Shape, shape: Shape, usual: Format) -> tuple[int, int]:
    """The usual block, unless the scales divide the weight evenly in another way."""
    if grid == usual.scales_shape(shape) or len(grid) != len(shape) or 0 in grid:
        return usual.block
    if shape[-2] % grid[-2] or shape[-1] % grid[-1]:
        return usual.block
    return shape[-2] // grid[-2], shape[-1] // grid[-1]


def _require_shape(tensor: Stored, shape: Shape) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{tensor.name} in {tensor.path.name} has shape {tensor.shape}, expected {shape} "
            f"for {tensor.dtype} and the model's config"
        )


def _tiles(rows: int, shape: Shape) -> Iterator[tuple[int, int]]:
    step = max(_TILE // max(math.prod(shape[1:]), 1), 1)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))
