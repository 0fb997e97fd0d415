"""Memory for weights. A decode step reads them all, and is faster with fewer pages to look up."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_PAGE_BYTES = 2 << 20


def zeros_like(tensor: Tensor) -> Tensor:
    """Dense, and on huge pages where Linux gives those to a program that asks."""
    if tensor.nbytes < _PAGE_BYTES or not tensor.is_cpu:
        return tensor.new_zeros(tensor.shape)
    memory = mmap.mmap(-1, tensor.nbytes + _PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _PAGE_BYTES
    # Only whole pages, so that no more memory is used. A kernel built without them refuses.
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, start, tensor.nbytes - tensor.nbytes % _PAGE_BYTES)
    flat = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=start)
    # Not a view, as vLLM's own weights are none.
    return flat.view(tensor.shape).data
