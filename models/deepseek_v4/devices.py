"""Whether a device runs attention on its kernel, or gathers the rows in plain torch."""

import warnings
from functools import cache

import torch
from torch import Tensor

from ... import ops
from . import selection


def has_attention_kernel(queries: Tensor) -> bool:
    """Whether `ops.sparse_attention` takes these [..., D] queries."""
    if queries.is_cuda:
        return _plugin_takes(queries.device, queries.dtype, queries.shape[-1])
    return selection.has_kernels(queries)


@cache
def _plugin_takes(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    """Only the installed release knows its limits, so it gets a call with nothing to launch."""
    q = torch.empty(0, 1, size, dtype=dtype, device=device)
    sinks = torch.empty(1, dtype=torch.float32, device=device)
    window = torch.empty(0, 2, dtype=torch.int32, device=device)
    try:
        ops.sparse_attention(q, q[:, 0], window, sinks)
    except (RuntimeError, TypeError, ValueError) as error:
        message = f"DeepSeek-V4's attention runs in plain torch on {device}: {error}"
        warnings.warn(message, stacklevel=1)
        return False
    return True
