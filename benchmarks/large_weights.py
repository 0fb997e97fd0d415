"""Random weights of true sizes, which take little time to make and little memory to hold."""

import ctypes
import mmap
import os

import torch
from torch import Tensor

#: So many experts differ. They are far larger than any cache, so each still comes from memory.
DISTINCT_EXPERTS = 16
#: A prime, so that no two rows are the same.
_DRAWN = 1_000_003
_MAP_FIXED = 0x10


def fill(tensor: Tensor, deviation: float = 0.02) -> Tensor:
    drawn = (torch.randn(min(_DRAWN, tensor.numel())) * deviation).to(tensor.dtype)
    for part in torch.split(tensor.view(-1), _DRAWN):
        part.copy_(drawn[: len(part)])
    return tensor


def expert_stack(shape: torch.Size, dtype: torch.dtype) -> Tensor:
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
