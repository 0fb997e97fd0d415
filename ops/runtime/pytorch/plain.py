"""What the plain-torch references share: reading a batch's index arguments."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .checks import Flags, Indices


def compute_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)


def _length(x: Tensor) -> Tensor:
    return (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def l2norm(x: Tensor) -> Tensor:
    return x / _length(x)


def l2norm_gradient(x: Tensor, grad: Tensor) -> Tensor:
    """x's gradient, from that of l2norm(x)."""
    length = _length(x)
    unit = x / length
    return (grad - unit * (unit * grad).sum(-1, keepdim=True)) / length


def silu_slope(x: Tensor) -> Tensor:
    return x.sigmoid() * (1 + x * (-x).sigmoid())


def as_list(given: Indices) -> list[Any]:
    return given.tolist() if isinstance(given, Tensor) else list(given)


def sequence_rows(cu_seqlens: Indices | None, batch: int, tokens: int) -> list[slice]:
    """Each sequence's rows, with the batch and token axes flattened."""
    bounds = [n * tokens for n in range(batch + 1)] if cu_seqlens is None else as_list(cu_seqlens)
    return [slice(start, end) for start, end in pairwise(bounds)]


def rows_in(ranges: Tensor) -> Tensor:
    """The rows of each of [T, 2] ranges, followed by -1 up to the longest."""
    starts, ends = ranges.long().T[..., None]
    rows: Tensor = starts + torch.arange(int((ends - starts).max()), device=ranges.device)
    return rows.masked_fill(rows >= ends, -1)


def per_sequence(given: Indices | Flags | None, default: int, sequences: int) -> list[int]:
    if given is None or isinstance(given, bool):
        return [default if given is None else given] * sequences
    return as_list(given)


def slot_table(indices: Indices | None, sequences: int, pad_slot_id: int) -> list[list[int | None]]:
    """A row of slots for each sequence, with None for padding."""
    if indices is None:
        return [[n] for n in range(sequences)]
    rows = [row if isinstance(row, list | tuple) else [row] for row in as_list(indices)]
    return [[None if slot in (-1, pad_slot_id) else slot for slot in row] for row in rows]
