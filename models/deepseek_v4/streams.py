"""What a layer caches: KV rows, and the compressed streams of its compressor and its indexer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    compress_kv,
    prepare_compression_groups,
)

from ...ops.softmax_pool import reference, softmax_pool
from ..backends import runs_cpu_kernels
from ..patching.derivatives import by_autograd, suit_cpu_kernels, with_plain_backward
from ..patching.modules import is_hooked
from .norms import Rotation, rotate

_MOST_RATE = 4096
_pool = partial(with_plain_backward, softmax_pool, partial(by_autograd, reference.softmax_pool))


def kv_rows(attention: Any, hidden: Tensor, rotation: Rotation) -> Tensor:
    return _rotate(attention.kv_proj(hidden), rotation, attention.kv_norm)


def streams_of(attention: Any) -> dict[str, Any]:
    """The module that makes each stream, by the cache's name for it."""
    compressor = attention.compressor
    modules = {"compressor": compressor, "indexer": getattr(compressor, "indexer", None)}
    return {name: module for name, module in modules.items() if module is not None}


def overlap_of(module: Any) -> int:
    """How many earlier groups an entry also pools. The indexer always takes one."""
    return getattr(module, "overlap_groups", 1)


def project(module: Any, hidden: Tensor) -> Tensor:
    return torch.cat([module.kv_proj(hidden), module.gate_proj(hidden)], dim=-1)


def compress(
    module: Any, raw: Tensor, counts: Tensor, tail: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The entries that `raw` adds to a stream, the new tail, and the groups before pooling."""
    bias, rate, overlap = module.position_bias, module.compress_rate, overlap_of(module)
    if _suit_pool(raw, bias, raw if tail is None else tail):
        groups, tail = prepare_compression_groups(raw, counts, rate, overlap, tail)
        before = counts[:, -(raw.shape[1] + 1), None] // rate
        positions = (before + torch.arange(groups.shape[1])) * rate
        pooled = _pool(groups, bias, positions == 0)
    else:
        kv, gate = raw.chunk(2, dim=-1)
        pooled, positions, tail, groups = compress_kv(kv, gate, bias, counts, tail, overlap)
    return _entries(module, pooled, positions), tail, groups


def packed_stream(module: Any, hidden: Tensor, offsets: Tensor) -> Tensor:
    """The entries of packed sequences, end to end. Any that follow those are never read."""
    raw, rate = project(module, hidden), module.compress_rate
    is_within = ((offsets + 1) % rate != 0).int()
    ends = is_within.argsort(dim=1, stable=True)[:, : max(raw.shape[1] // rate, 1)]
    return entries_at(module, raw, ends, offsets.gather(1, ends))


def entries_at(module: Any, raw: Tensor, ends: Tensor, offsets: Tensor) -> Tensor:
    """The entries whose last tokens are in these [B, E] columns, and this far into a sequence."""
    bias, rate = module.position_bias, module.compress_rate
    back = torch.arange(1 - (1 + overlap_of(module)) * rate, 1, device=raw.device)
    rows = torch.arange(len(raw), device=raw.device)[:, None, None]
    groups = raw[rows, (ends[..., None] + back).clamp_min(0)]
    positions = (offsets + 1 - rate).clamp_min(0)
    pool = _pool if _suit_pool(raw, bias) else reference.softmax_pool
    return _entries(module, pool(groups, bias, positions == 0), positions)


def extend_stream(name: str, module: Any, hidden: Tensor, mask: Tensor, cache: Any) -> Tensor:
    """All of a stream's entries, after it has taken `hidden` under the compression `mask`."""
    tail = None if cache is None else cache.get_compression_tail(module.layer_idx, name)
    entries, tail, groups = compress(module, project(module, hidden), mask, tail)
    if cache is not None:
        entries = cache.update_compressed_states(
            entries,
            module.layer_idx,
            mask,
            hidden.shape[1],
            group_size=module.compress_rate,
            name=name,
            tail=tail,
            groups=groups,
        )
    return entries


def _suit_pool(raw: Tensor, bias: Tensor, *others: Tensor) -> bool:
    return (
        runs_cpu_kernels(raw) and suit_cpu_kernels(raw, bias, *others) and len(bias) <= _MOST_RATE
    )


def _entries(module: Any, pooled: Tensor, positions: Tensor) -> Tensor:
    return _rotate(pooled, module.rotary_emb(pooled, positions, "compress"), module.kv_norm)


def _rotate(rows: Tensor, rotation: Rotation, norm: Any) -> Tensor:
    # A hook on the norm must see the shape that transformers gives it.
    if is_hooked(norm):
        rows, norm = norm(rows), None
    return rotate(rows[:, :, None], rotation, norm)[:, :, 0]
