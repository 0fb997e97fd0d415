"""DeepSeek-V4's experts at their true sizes, which take little memory to hold."""

import ctypes
import mmap
import os
from typing import Any

import torch
from torch import Tensor

from prefillkit.models.linear.experts import WholeExperts
from prefillkit.models.linear.packed import BLOCKS, FP4, Format
from prefillkit.ops.linear.reference import unpack

#: So many experts differ. They are far larger than any cache, so each still comes from memory.
DISTINCT_EXPERTS = 16
_MAP_FIXED = 0x10


def _stack(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """An empty stack in which the same DISTINCT_EXPERTS are mapped again and again."""
    size, total = (n * shape[1:].numel() * dtype.itemsize for n in (DISTINCT_EXPERTS, shape[0]))
    stack = torch.frombuffer(mmap.mmap(-1, total), dtype=dtype).view(shape)
    libc, file = ctypes.CDLL(None, use_errno=True), os.memfd_create("experts")
    libc.mmap.restype = ctypes.c_void_p
    os.ftruncate(file, size)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_POPULATE
    for part in torch.split(stack, DISTINCT_EXPERTS):
        place = ctypes.c_void_p(part.data_ptr()), ctypes.c_size_t(part.nbytes)
        if libc.mmap(*place, access, flags | _MAP_FIXED, file, ctypes.c_long(0)) != part.data_ptr():
            raise OSError(ctypes.get_errno(), "the experts could not be mapped")
    os.close(file)
    return stack


@torch.no_grad()
def fill_experts(stock: Any) -> Any:
    """Give random weights to experts on the meta device, and return the same ones in FP4."""
    for name, stack in list(stock.named_parameters()):
        setattr(stock, name, torch.nn.Parameter(_stack(stack.shape, stack.dtype), False))
    format, numbers = Format(FP4, torch.uint8, BLOCKS[FP4]), range(stock.num_experts)
    packed: Any = WholeExperts(stock, numbers[:DISTINCT_EXPERTS], lambda _: format)
    packed.to_empty(device="cpu")
    distinct = [packed.get_submodule(str(number)) for number in numbers[:DISTINCT_EXPERTS]]
    for number, expert in enumerate(distinct):
        places = *stock.gate_up_proj[number].chunk(2), stock.down_proj[number]
        for linear, place in zip(expert.values(), places, strict=True):
            codes, scales = linear.codes.random_(256), linear.scales.random_(118, 122)
            place.copy_(unpack(codes, scales, place.dtype))
    for number in numbers:
        packed.add_module(str(number), distinct[number % DISTINCT_EXPERTS])
    return packed
