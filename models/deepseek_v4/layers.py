"""The stand-ins of DeepSeek-V4's layers and their attention.

The decoder has vetted their keywords. Given other masks than its own, they run the stock code.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_sliding_window_causal_mask

from ..patching.derivatives import is_exporting, needs_other_derivatives
from ..patching.modules import has_its_weights, hook_reads_results, is_hooked, is_stock
from ..patching.pickles import moved_names
from ..patching.stand_in import StandIn, forward_attribute
from .attention import Queries, View, attend, skipped_modules
from .branches import attend_branches
from .connections import run_layer
from .masks import BRANCHES, OFFSETS, PADDING, WINDOW, are_sparse
from .norms import Rotation
from .streams import extend_stream, kv_rows, packed_stream, streams_of

__getattr__ = moved_names(__name__)


class FusedLayer(StandIn):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or not are_sparse(kwargs.get("attention_mask")):
            return self.stock(*args, **kwargs)
        return run_layer(self.layer, *args, **kwargs)


class SparseAttention(StandIn):
    slower = "attention"

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if not are_sparse(kwargs.get("attention_mask")):
            return self.stock(*args, **kwargs)
        layer, masks = self.layer, kwargs["attention_mask"]
        hidden, cache, offsets = kwargs["hidden_states"], kwargs.get("cache"), masks.get(OFFSETS)
        is_vetted = offsets is not None or BRANCHES in masks
        if not is_vetted and (reason := reason_for_stock(layer, hidden)):
            self.fall_back(reason)
            dense = create_sliding_window_causal_mask(
                layer.config, hidden, masks[PADDING], cache, layer_idx=layer.layer_idx
            )
            masks = {**masks, "sliding_attention": dense}
            return self.stock(*args, **kwargs | {"attention_mask": masks})

        rotation = kwargs["position_embeddings"][layer.rope_layer_type]
        run = _attend_to_trunk if BRANCHES in masks else _attend_to_all
        return layer.o_b_proj(
            run(layer, hidden, rotation, kwargs["position_ids"], masks, cache)
        ), None


def _attend_to_all(
    layer: Any, hidden: Tensor, rotation: Rotation, positions: Tensor, masks: Any, cache: Any
) -> Tensor:
    queries = Queries(layer, hidden, rotation)
    view = _view(queries, layer, masks, cache)
    return attend(layer, queries, view, _index_rotation(layer, hidden, positions) or rotation)


def _attend_to_trunk(
    layer: Any, hidden: Tensor, rotation: Rotation, positions: Tensor, masks: Any, cache: Any
) -> Tensor:
    row, index_rotation = masks[BRANCHES], _index_rotation(layer, hidden, positions) or rotation
    trunk, own = zip(*map(row.cut, (*rotation, *index_rotation)), strict=True)
    queries = Queries(layer, row.cut(hidden)[0], trunk[:2])
    text = _view(queries, layer, masks, cache)
    heads = attend(layer, queries, text, trunk[2:])
    return torch.cat([heads, attend_branches(layer, hidden, (own[:2], own[2:]), text, row)], 1)


def _index_rotation(layer: Any, hidden: Tensor, positions: Tensor) -> Rotation | None:
    """The indexer has its own rope, whose frequencies may follow the positions that it has seen."""
    indexer = streams_of(layer).get("indexer")
    return indexer and indexer.rotary_emb(hidden, positions, "compress")


def _view(queries: Queries, layer: Any, masks: Any, cache: Any) -> View:
    """What they see, once the cache has taken their tokens."""
    hidden, offsets = queries.hidden, masks.get(OFFSETS)
    rows = _extend_window(layer, hidden, queries.rotation, cache)
    modules, counts = streams_of(layer), None
    if offsets is not None:
        streams = {name: packed_stream(each, hidden, offsets) for name, each in modules.items()}
    else:
        mask: Any = masks.get("compression")
        streams = {n: extend_stream(n, each, hidden, mask, cache) for n, each in modules.items()}
        counts = mask[:, -(hidden.shape[1] + 1) :] if streams else None
    return View(rows, masks[PADDING], masks[WINDOW], streams, counts, offsets)


def reason_for_stock(attention: Any, *inputs: Tensor) -> str | None:
    if hook_reads_results(attention):
        return "a hook that gets the attention weights"
    # A hook would see a tile at a time, or nothing. Only o_b_proj is called as it always is.
    inner = (m for m in attention.modules() if m is not attention and m is not attention.o_b_proj)
    if any(map(is_hooked, inner)):
        return "a hook within attention"
    for module in skipped_modules(attention):
        if not has_its_weights(module) or not is_stock(module):
            return "offloaded weights, or another library's compressor or indexer"
        is_wrapped = forward_attribute(module) != "forward"
        if is_wrapped and next(module.parameters()).device != attention.sinks.device:
            return "a device_map that splits an attention layer"
    if attention.training and attention.attention_dropout:
        return "attention dropout"
    if needs_other_derivatives(*inputs, *(attention.parameters() if is_exporting() else ())):
        return "derivatives for torch.func, forward mode or torch.export"
    return None


def _extend_window(layer: Any, hidden: Tensor, rotation: Any, cache: Any) -> Tensor:
    """The cached KV rows, and then the new ones."""
    rows, index = kv_rows(layer, hidden, rotation), layer.layer_idx
    if cache is None:
        return rows
    end = int(cache.get_seq_length(index)) + rows.shape[1]
    _, first_column = cache.get_mask_sizes(rows.shape[1], index)
    keys: Tensor = cache.update(rows[:, None], rows[:, None], index)[0]
    # A static cache returns its unused rows too.
    return keys[:, 0, : end - first_column]
