"""Turning per-token sequence numbers into the bounds that the operators take."""

import torch
from torch import Tensor


def bounds_of(seq_idx: Tensor) -> Tensor:
    """`cu_seqlens` over the flattened [B, T] tokens. On an accelerator this synchronises."""
    starts = torch.ones_like(seq_idx, dtype=torch.bool)
    starts[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0]
