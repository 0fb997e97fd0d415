"""Turning what marks each token's sequence into the bounds that the operators take."""

import torch
from torch import Tensor

from ..ops.runtime.pytorch.checks import MOST_ENTRIES
from ..ops.runtime.torch_private import promise


def bounds_at(starts: Tensor) -> Tensor:
    """`cu_seqlens` over the flattened [B, T] tokens. On an accelerator this synchronises."""
    bounds = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0]
    if torch.compiler.is_compiling():
        promise(bounds.shape[0] >= 2)
        promise(bounds.shape[0] <= MOST_ENTRIES)
    return bounds


def bounds_of(seq_idx: Tensor) -> Tensor:
    starts = torch.ones_like(seq_idx, dtype=torch.bool)
    starts[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    return bounds_at(starts)
