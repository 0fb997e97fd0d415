"""A tensor's contents as a short text, at the speed of its device's memory."""

import zlib

import torch
from torch import Tensor

# Words in a row of the table whose rows and columns are summed. In an odd number of words, flipped
# signs cannot cancel.
_WIDTH, _WORD_BYTES = 1023, 8


def contents(tensor: Tensor) -> str:
    """The same for tensors that are equal bit for bit, whatever their strides and devices."""
    data = as_bytes(tensor)
    body = len(data) - len(data) % (_WIDTH * _WORD_BYTES)
    if body:
        aligned = data.clone() if data.storage_offset() % _WORD_BYTES else data
        table = aligned[:body].view(torch.int64).view(-1, _WIDTH)
        data = torch.cat([as_bytes(table.sum(0)), as_bytes(table.sum(1)), data[body:]])
    # A copy, since memory that NumPy has seen can never be resized, as FSDP resizes a weight's.
    checksum = zlib.crc32(data.to("cpu", copy=True).numpy().data)
    return f"{tuple(tensor.shape)} {tensor.dtype} with checksum {checksum}"


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    # `contiguous` would keep any stride for one element or none, and `view` refuses that.
    dense = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)
