"""The hyper-connections' registered operators, and their calls into a backend."""

import torch
from torch import Tensor

from ..runtime.library.limits import Takes
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register

COLLAPSE = EntryPoint("pk_private_hyper_collapse", __file__, triton=Takes())
EXPAND = EntryPoint("pk_private_hyper_expand", __file__, triton=Takes())


def _allocate_collapsed(streams: Tensor, projection: Tensor) -> tuple[Tensor, Tensor]:
    tokens, count, width = streams.shape
    mixing = streams.new_empty(tokens, max(len(projection) - count, 0), dtype=torch.float32)
    return streams.new_empty(tokens, width), mixing


def _collapse(
    streams: Tensor,
    projection: Tensor,
    base: Tensor,
    scale: Tensor,
    iterations: int,
    norm_eps: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    fields = dict(locals())
    out, mixing = _allocate_collapsed(streams, projection)
    COLLAPSE(out.device, out=out, mixing=mixing if mixing.shape[1] else None, **fields)
    return out, mixing


def _expand(streams: Tensor, update: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    out = streams.new_empty(streams.shape)
    EXPAND(out.device, streams=streams, update=update, post=post, comb=comb, out=out)
    return out


hyper_collapse = register("_hyper_collapse", _collapse, _allocate_collapsed)
hyper_expand = register("_hyper_expand", _expand)
