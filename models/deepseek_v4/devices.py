"""Whether a device runs attention on its kernel, or gathers the rows in plain torch."""

from torch import Tensor

from ...ops.sparse_attention.native import ENTRY
from ..backends import serves
from . import selection


def has_attention_kernel(queries: Tensor) -> bool:
    """Whether `ops.sparse_attention` takes these [..., D] queries."""
    if queries.is_cuda:
        otherwise = "DeepSeek-V4's attention runs in plain torch"
        dtype, size = queries.dtype, queries.shape[-1]
        return serves(queries.device, ENTRY, otherwise=otherwise, dtype=dtype, D=size)
    return selection.has_kernels(queries)
