"""index_topk in plain torch, one query at a time."""

import torch
from torch import Tensor

from ..runtime.pytorch.checks import Indices
from ..runtime.pytorch.plain import as_list, compute_dtype


def scores_of(q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    """One query's [H, D] heads and [H] weights, against [E, D] keys."""
    dtype = compute_dtype(q)
    return weights.to(dtype) @ (q.to(dtype) @ keys.to(dtype).T).relu()


def index_topk(q: Tensor, keys: Tensor, weights: Tensor, key_range: Indices, k: int) -> Tensor:
    """The definition of `prefillkit.ops.index_topk`."""
    out = q.new_full((len(q), k), -1, dtype=torch.int32)
    keys = keys.to(compute_dtype(keys))
    for t, (start, end) in enumerate(as_list(key_range)):
        scores = scores_of(q[t], keys[start:end], weights[t])
        best = scores.argsort(descending=True, stable=True)[:k]
        out[t, : len(best)] = start + best.sort().values
    return out
