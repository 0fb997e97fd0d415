"""Exactly which bytes a call may touch. The gaps of a strided tensor are out of bounds too."""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from prefillkit.ops.runtime.library.abi import DTYPE_CODES, TensorView
from prefillkit.ops.transpose_quant.reference import BLOCK

#: [n, 2]: where each range of bytes begins and ends.
Ranges = NDArray[np.int64]

_ITEM_SIZES = {code: dtype.itemsize for dtype, code in DTYPE_CODES.items()}
_UPDATED = ("conv_states", "states")
_PRODUCED = ("out", "out1", "out2", "out3", "final_state", "mixing")


def _ranges(address: int, item_size: int, shape: Sequence[int], strides: Sequence[int]) -> Ranges:
    starts, length = np.array([address]), item_size
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if stride * item_size == length:
            length *= size
        else:
            starts = (starts[:, None] + np.arange(size) * stride * item_size).ravel()
    return np.stack([starts, starts + length], axis=1)


def tensor_ranges(tensor: torch.Tensor) -> Ranges:
    return _ranges(tensor.data_ptr(), tensor.element_size(), tensor.shape, tensor.stride())


def _view_ranges(view: TensorView) -> Ranges:
    # A view does not give its rank. But one that has data has elements, so its zeros are no axes.
    shape = [size or 1 for size in view.shape]
    return _ranges(view.data, _ITEM_SIZES[view.dtype], shape, view.stride)


def _expert_ranges(args: ctypes.Structure) -> list[Ranges]:
    if not getattr(args, "experts", 0):
        return []
    counts, outs, scales = (
        np.array([entry or 0 for entry in table[: args.experts]], np.int64)
        for table in (args.tokens_per_expert, args.outs, args.scales)
    )
    sizes = -(-counts // BLOCK) * BLOCK * args.x.shape[1]
    return [np.stack([outs, outs + sizes], 1), np.stack([scales, scales + sizes // BLOCK * 4], 1)]


def footprint(args: ctypes.Structure) -> tuple[list[Ranges], list[Ranges], list[Ranges]]:
    """What a call reads, what it updates in place, and what it must write in full."""
    read: list[Ranges] = []
    updated: list[Ranges] = []
    produced = _expert_ranges(args)
    for name, *_ in args._fields_:
        view = getattr(args, name)
        if isinstance(view, TensorView) and view.data:
            role = updated if name in _UPDATED else produced if name in _PRODUCED else read
            role.append(_view_ranges(view))
    return read, updated, produced


def merged(lists: Sequence[Ranges]) -> Ranges:
    """The same bytes as sorted, disjoint ranges."""
    ranges = np.concatenate([np.empty((0, 2), np.int64), *lists])
    ranges = ranges[ranges[:, 0] < ranges[:, 1]]
    if not len(ranges):
        return ranges
    begins, ends = np.sort(ranges, axis=0).T
    gaps = begins[1:] > ends[:-1]
    return np.stack([begins[np.r_[True, gaps]], ends[np.r_[gaps, True]]], axis=1)
