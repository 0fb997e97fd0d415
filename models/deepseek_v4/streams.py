"""What a layer caches: KV rows, and the compressed streams of its compressor and its indexer."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb, compress_kv

Rotation = tuple[Tensor, Tensor]


def kv_rows(attention: Any, hidden: Tensor, rotation: Rotation) -> Tensor:
    return _rotate(attention.kv_norm(attention.kv_proj(hidden)), rotation)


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
    kv, gate = raw.chunk(2, dim=-1)
    pooled, positions, tail, groups = compress_kv(
        kv, gate, module.position_bias, counts, tail, overlap_of(module)
    )
    pooled = module.kv_norm(pooled)
    return _rotate(pooled, module.rotary_emb(pooled, positions, "compress")), tail, groups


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


def _rotate(rows: Tensor, rotation: Rotation) -> Tensor:
    return apply_rotary_pos_emb(rows[:, None], *rotation)[:, 0]
