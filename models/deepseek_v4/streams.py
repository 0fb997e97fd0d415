"""What a layer caches: KV rows, and the compressed streams of its compressor and its indexer."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    compress_kv,
    prepare_compression_groups,
)

from ...ops.softmax_pool import softmax_pool
from ..patching.derivatives import suit_cpu_kernels
from ..patching.modules import is_hooked
from .norms import Rotation, rotate

_MOST_RATE = 4096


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
    if suit_cpu_kernels(raw, bias, raw if tail is None else tail) and rate <= _MOST_RATE:
        groups, tail = prepare_compression_groups(raw, counts, rate, overlap, tail)
        before = counts[:, -(raw.shape[1] + 1), None] // rate
        positions = (before + torch.arange(groups.shape[1])) * rate
        pooled = softmax_pool(groups, bias, positions == 0)
    else:
        kv, gate = raw.chunk(2, dim=-1)
        pooled, positions, tail, groups = compress_kv(kv, gate, bias, counts, tail, overlap)
    rotation = module.rotary_emb(pooled, positions, "compress")
    return _rotate(pooled, rotation, module.kv_norm), tail, groups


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


def _rotate(rows: Tensor, rotation: Rotation, norm: Any) -> Tensor:
    # A hook on the norm must see the shape that transformers gives it.
    if is_hooked(norm):
        rows, norm = norm(rows), None
    return rotate(rows[:, :, None], rotation, norm)[:, :, 0]
