"""Turning what marks each token's sequence into the bounds that the operators take."""

import torch
from torch import Tensor

from ..ops.runtime.pytorch.checks import MOST_ENTRIES
from ..ops.runtime.torch_private import promise

_IS_TIGHT = "prefillkit_is_tight"


def tight(bounds: Tensor) -> Tensor:
    """Note on them that they end with the last token, and that no sequence is empty."""
    if not torch.compiler.is_compiling():
        vars(bounds)[_IS_TIGHT] = True
    return bounds


def is_tight(bounds: Tensor) -> bool:
    return not torch.compiler.is_compiling() and _IS_TIGHT in vars(bounds)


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
    return tight(bounds_at(starts))
