"""Making every layer of a decoder see the same sequences and the same padding."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_masks_for_generate

from ...ops.runtime.library.selection import host_reads
from ...ops.runtime.torch_private import own_modules
from ..patching.arguments import unknown_arguments
from ..patching.branches import Branches
from ..patching.call import Call
from ..patching.chunks import can_cut, run_in_chunks
from ..patching.decoder import DecoderStandIn
from ..patching.layout import Layout
from ..patching.modules import is_stock
from ..patching.one_by_one import run_in_groups
from ..patching.prepared_masks import prepared_masks, refuse_branches
from ..patching.stand_in import lost_stand_in, restore_stand_in, stand_in_of
from ..patching.tokenwise import is_blind_to_cuts
from ..patching.tracing import is_opaque, may_hold
from ..patching.wrappers import is_sharded
from .branches import lead_of
from .chunks import chunk_size
from .classes import is_mixer
from .linear_attention import reason_for_stock, stock_heeds_packing
from .masks import (
    LINEAR,
    branch_masks,
    has_indexer,
    packed_masks,
    reaches,
    takes_reaches,
    understands_reaches,
)
from .padding import for_all_layers

#: Enough rows for the matmuls, and few enough that their square is cheap.
_GROUP_TOKENS, _DEVICE_GROUP_TOKENS = 512, 4096


class FusedDecoder(DecoderStandIn):
    slower = "decoder"

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _recover_from_kernelize(self.layer)
        return super().run(*args, **kwargs)

    def cannot_pack(self, call: Call, layout: Layout) -> str | None:
        if getattr(call.config, "ple_layer_ids", None):
            return "ple_layer_ids"
        if has_indexer(call) and len(call.tokens) > 1:
            return "an indexer, in several rows"
        if (
            call.attention not in ("sdpa", "eager", "flex_attention")
            and "flash" not in call.attention
        ):
            return f"the attention implementation {call.attention!r}"
        if isinstance(call.mask, Mapping) and not _covers_attention(call):
            return "a kind of attention that has no mask"
        if layout.valid is not None and not call.has_prepared_mask and not _takes_our_masks(call):
            # These tell sequences apart by bounds or by positions, and then read no mask.
            has_bounds = has_indexer(call) or "flash" in call.attention
            if not has_bounds or may_hold(layout.gap_ends()):
                return "padding, in this kind of attention"
        return None if stock_heeds_packing(self.layer.device) else _unfused(call)

    def cannot_skip_gaps(self, call: Call, layout: Layout) -> str | None:
        if getattr(call.config, "ple_layer_ids", None):
            return "the n-grams of ple_layer_ids"
        if "sliding_attention" in call.config.layer_types and not call.has_prepared_mask:
            return "a sliding window"
        # Asking each layer would slow a decode step, and its prefill has been asked about.
        is_host_step = call.tokens.shape[1] == 1 and not call.is_device_step
        if is_host_step and not may_hold(~layout.valid[:, -2:]):  # type: ignore[index]
            return None
        return _unfused(call)

    def least_trunk(self, call: Call) -> int | None:
        if _unfused(call) or not understands_reaches(call, Layout()):
            return None
        leads = list(map(lead_of, self.layer.layers.modules()))
        return None if None in leads else max([1, *filter(None, leads)])

    def branch_masks(self, call: Call, row: Branches) -> dict[str, Any]:
        return branch_masks(call, row)

    def run_batch(self, call: Call, layout: Layout) -> Any:
        group = _GROUP_TOKENS if call.tokens.is_cpu else _DEVICE_GROUP_TOKENS
        is_long_pack = layout.starts is not None and call.tokens.shape[1] > group
        if is_long_pack and not takes_reaches(call, layout) and _is_better_in_groups(call):
            return run_in_groups(call, layout, self._run_whole, group)
        size = chunk_size(call) if layout.starts is None else None
        if size and takes_reaches(call, layout) and can_cut(call):
            return run_in_chunks(call, size, partial(self._run_chunk, layout))
        return self._run_whole(call, layout)

    def _run_chunk(self, whole: Layout, call: Call) -> Any:
        valid = None if whole.valid is None else whole.valid[:, : call.mask.shape[1]]
        return self._run_whole(call, Layout(None if valid is None or valid.all() else valid))

    def _run_whole(self, call: Call, layout: Layout) -> Any:
        changes: dict[str, Any] = {}
        if layout.starts is not None:
            changes = _packing_keywords(call, layout)
        elif call.positions is None and layout.valid is not None and not call.has_prepared_mask:
            changes["position_ids"] = layout.positions()[:, -call.tokens.shape[1] :]
        return self.stock(**call.given | changes | {"attention_mask": _masks(call, layout)})


def _unfused(call: Call) -> str | None:
    """Why a gated delta layer is going to run other code than ours, if one is."""
    if unknown := unknown_arguments(call.given):
        return f"transformers' gated delta layer, which runs because of {unknown}"
    for mixer in _mixers(call.decoder.layers):
        stand_in = stand_in_of(mixer)
        # A model that is not patched gets here with our forward lent to its layers.
        if not (stand_in.is_active() if stand_in else is_stock(mixer)):
            return "another library's gated delta layer"
        # The layer's input is like this weight.
        if reason := reason_for_stock(mixer, mixer.conv1d.weight, call.cache):
            return f"transformers' gated delta layer, which runs because of {reason}"
    return None


def _mixers(module: nn.Module) -> Iterator[Any]:
    """It looks into layers and their wrappers, and no deeper: a decode step may ask."""
    children = own_modules(module)
    if any(map(is_mixer, children.values())) or "self_attn" in children:
        return filter(is_mixer, children.values())
    return (mixer for child in children.values() if child is not None for mixer in _mixers(child))


def _covers_attention(call: Call) -> bool:
    return all(call.mask.get(k) is not None for k in call.config.layer_types if k != LINEAR)


def _is_better_in_groups(call: Call) -> bool:
    """Stock eager attention and Qwen4's score every pair of a row's tokens, whatever the mask."""
    decoder = call.decoder
    if not (has_indexer(call) or call.attention == "eager") or is_opaque(call.tokens):
        return False
    # DDP takes a weight's gradient from only one reentrant checkpoint.
    checkpoint = getattr(decoder.layers[0], "_gradient_checkpointing_func", None)
    return (
        not (decoder.training and getattr(checkpoint, "keywords", {}).get("use_reentrant"))
        and not (call.option("output_attentions") or call.has_prepared_mask or is_sharded(decoder))
        and all(is_blind_to_cuts(module) for module in decoder.modules() if module is not decoder)
    )


def _takes_our_masks(call: Call) -> bool:
    is_causal = call.option("is_causal", True)
    return call.attention in ("sdpa", "eager") and not has_indexer(call) and is_causal


def _packing_keywords(call: Call, layout: Layout) -> dict[str, Any]:
    """Linear attention, flash attention and Qwen4's read the bounds; the rest, the positions."""
    bounds, length, positions = layout.bounds(), call.tokens.shape[1], call.positions
    if positions is None:
        positions = layout.positions()
    elif positions.ndim == 3:
        rotation = positions[-3:].expand(3, len(call.tokens), -1)
        positions = torch.cat([layout.positions()[None].to(rotation), rotation])
    return {
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds),
        **dict.fromkeys(("max_length_q", "max_length_k"), length),
        **{"seq_idx": layout.numbers(), "position_ids": positions},
    }


def _masks(call: Call, layout: Layout) -> Any:
    """What the stock decoder gets as its `attention_mask`."""
    mask, valid, length = call.mask, layout.valid, call.tokens.shape[1]
    linear = {LINEAR: None if valid is None else for_all_layers(valid[:, -length:])}
    if call.has_prepared_mask:
        for each in prepared_masks(call) if length > 1 else ():
            refuse_branches(call, each)
        if isinstance(mask, Mapping):
            return dict(mask) | (linear if mask.get(LINEAR) is None else {})
        if prepared_masks(call) and has_indexer(call):
            raise ValueError("attention_mask is 4-D, and this model's indexer takes a 2-D one")
        return dict.fromkeys(call.config.layer_types, mask) | linear
    if takes_reaches(call, layout):
        return reaches(call, layout) | linear
    if layout.starts is not None and _takes_our_masks(call):
        return packed_masks(call, layout) | linear
    if layout.starts is not None or mask is None:
        return None
    if valid is not None and _needs_our_linear_mask(call, valid):
        like = torch.empty(len(valid), length, 0, dtype=call.decoder.dtype, device=valid.device)
        return create_masks_for_generate(call.config, like, valid, call.cache) | linear
    return mask != 0 if valid is None else valid


def _needs_our_linear_mask(call: Call, valid: Tensor) -> bool:
    if call.tokens.shape[1] == 1:
        # transformers takes it that a single token is no padding.
        return call.is_device_step or may_hold(~valid[:, -1])
    # With it, an accelerator's layers look for gaps once. The stock decoder alone heeds is_causal.
    return not (host_reads(valid) or is_opaque(valid) or "is_causal" in call.given)


def _recover_from_kernelize(decoder: nn.Module) -> None:
    # It treats all gated delta layers alike, so the first one tells.
    layers = decoder.get_submodule("layers").children()
    sample = next((each for each in layers if any(map(is_mixer, each.modules()))), decoder)
    if any(map(lost_stand_in, sample.modules())):
        for module in decoder.modules():
            restore_stand_in(module)
