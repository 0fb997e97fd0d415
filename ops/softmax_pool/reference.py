"""softmax_pool in plain torch."""

import torch
from torch import Tensor

from ..runtime.pytorch.plain import compute_dtype


def softmax_pool(groups: Tensor, bias: Tensor, opens: Tensor) -> Tensor:
    """The definition of `prefillkit.ops.softmax_pool.softmax_pool`."""
    (rate, projected), parts = bias.shape, groups.shape[2] // len(bias)
    values, gates = groups.to(compute_dtype(groups)).chunk(2, dim=-1)
    gates = gates + bias.repeat(parts, 1)
    if parts == 2:
        half, unseen = projected // 2, opens[..., None, None]
        values, gates = (
            torch.cat([t[:, :, :rate, :half].masked_fill(unseen, fill), t[:, :, rate:, half:]], 2)
            for t, fill in ((values, 0), (gates, -torch.inf))
        )
    return (values * gates.softmax(2)).sum(2).to(groups.dtype)
