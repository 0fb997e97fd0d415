"""Random weights in each format, for the cases and the workloads."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.gating.case import DTYPE_NAMES
from . import reference

E8M0 = torch.float8_e8m0fnu
_FLOATS = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def random_weight(
    format: str, *shape: int, scales: torch.dtype = E8M0
) -> tuple[Tensor, Tensor | None]:
    """A [..., N, K] weight of "bf16", "fp16", "fp32", "int8", "fp8" or "fp4", and its scale."""
    *stack, outputs, inputs = shape
    if format in _FLOATS:
        return (torch.randn(shape) / 8).to(_FLOATS[format]), None
    if format == "int8":
        columns = inputs + -inputs % reference.ROTATED
        codes = torch.randint(-127, 128, (*stack, outputs, columns), dtype=torch.int8)
        return codes, (torch.rand(*stack, outputs) + 1) / 1024
    columns, least = (inputs, -12) if format == "fp8" else (inputs // 2, -7)
    codes = torch.randint(-128, 128, (*stack, outputs, columns), dtype=torch.int8)
    if format == "fp8":
        codes = codes.masked_fill(codes & 127 == 127, 0).view(torch.float8_e4m3fn)
    rows, columns = reference.BLOCKS[codes.dtype]
    exponents = torch.rand(*stack, -(-outputs // rows), -(-inputs // columns)) * 4 + least
    return codes, exponents.exp2().to(scales)


def moved(device: torch.device, *tensors: Any) -> list[Any]:
    return [None if each is None else each.to(device) for each in tensors]
