"""The indexer's registered operator, and its call into the C ABI."""

import torch
from torch import Tensor

from ..runtime.library.limits import Takes
from ..runtime.pytorch import indices
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register
from ..runtime.pytorch.replay import on_every_call

ENTRY = EntryPoint("pk_index_topk", __file__, triton=Takes())


def _allocate(q: Tensor, k: int) -> Tensor:
    return q.new_empty((q.shape[0], k), dtype=torch.int32)


def _kernel(q: Tensor, keys: Tensor, weights: Tensor, key_range: Tensor, k: int) -> Tensor:
    on_every_call(indices.check_ranges, "key_range", key_range, keys.shape[0])
    out, tensors = _allocate(q, k), {"q": q, "keys": keys, "weights": weights}
    ENTRY(q.device, rows=("q", "keys"), key_range=key_range, out=out, **tensors)
    return out


index_topk = register("_index_topk", _kernel, _allocate)
