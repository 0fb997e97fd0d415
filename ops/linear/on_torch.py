"""int8 layers on torch's matmul, which alone uses AMX. Sums are exact, so the bits are the same."""

import torch
from torch import Tensor

from ..runtime.library.amx import torch_is_faster_in_bf16
from ..runtime.torch_private import int_mm

#: With fewer, both wait for memory, and torch would repack the weight first.
_MIN_ROWS = 64
#: Sums are made and scaled in tiles of this many rows, and about this many values for each thread.
_TILE_ROWS, _TILE_SUMS = 2048, 1 << 18


def torch_multiplies_int8(rows: int) -> bool:
    """Whether `linear` and `linears` do so. The other functions never do."""
    return torch_is_faster_in_bf16() and rows >= _MIN_ROWS and bool(torch.backends.mkldnn.enabled)


def multiply(
    codes: Tensor, factors: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    weight = weight.contiguous()
    width = max(_TILE_SUMS * torch.get_num_threads() // min(len(codes), _TILE_ROWS) // 64, 1) * 64
    for first in range(0, len(codes), _TILE_ROWS):
        rows = slice(first, first + _TILE_ROWS)
        for start in range(0, len(weight), width):
            tile = slice(start, start + width)
            sums = int_mm(codes[rows], weight[tile].T).float()
            sums.mul_(factors[rows, None]).mul_(scale[tile])
            out[rows, tile] = sums if bias is None else sums.add_(bias[tile])
