"""Whether a device's kernels take a gated delta layer, known before the layer changes a cache."""

from typing import Any

import torch
from torch import Tensor

from ...ops.conv1d_qkv.native import ENTRY as CONVOLUTION
from ...ops.gated_delta.native import CHUNK, UPDATE
from ..backends import refusal, runs_cpu_kernels


def kernel_refusal(layer: Any, hidden: Tensor) -> str | None:
    if runs_cpu_kernels(hidden) or hidden.is_meta:
        return None
    device, dtype = hidden.device, hidden.dtype
    # The kernels get what the projections make.
    if _has_autocast(device.type) and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    reason: str | None = _refusal(device, dtype, layer.head_k_dim, layer.head_v_dim)
    return reason


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_autocast(device_type: str) -> bool:
    """torch 2.10 cannot trace the question."""
    return torch.amp.is_autocast_available(device_type)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _refusal(device: torch.device, dtype: torch.dtype, keys: int, values: int) -> str | None:
    call = {"dtype": dtype, "head_dim": keys, "K": keys, "V": values}
    return refusal(device, CONVOLUTION, CHUNK, UPDATE, **call)
