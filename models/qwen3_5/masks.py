"""What a decoder's attention layers get as their masks."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...ops.runtime.torch_private import own_modules
from .. import caches
from ..backends import runs_cpu_kernels
from ..patching.arguments import unknown_arguments
from ..patching.branches import Branches
from ..patching.call import Call
from ..patching.derivatives import needs_other_derivatives
from ..patching.layout import Layout
from ..patching.modules import hook_reads_keywords, is_stock
from ..patching.stand_in import is_in_place, stand_in_of
from ..patching.tracing import is_opaque
from . import attend
from .full_attention import FusedAttention
from .indexer import counts_tokens
from .reach import Reach

LINEAR = "linear_attention"


def has_indexer(call: Call) -> bool:
    return hasattr(call.config, "indexer_n_heads")


def takes_reaches(call: Call, layout: Layout) -> bool:
    """Whether our attention runs. An accelerator needs it only to be spared a large mask."""
    tokens, marks = call.tokens, layout.valid if layout.starts is None else layout.starts
    if has_indexer(call):
        is_gain = runs_cpu_kernels(tokens) and not is_opaque(tokens)
    else:
        size = 0 if marks is None or is_opaque(marks) else marks.shape[1] * tokens.shape[1]
        is_gain = runs_cpu_kernels(tokens) or (
            tokens.shape[1] > 1 and not attend.is_small_mask(size, tokens)
        )
    return is_gain and understands_reaches(call, layout)


def understands_reaches(call: Call, layout: Layout) -> bool:
    return (
        call.attention == "sdpa"
        and ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
        and call.option("is_causal", True)
        and not unknown_arguments(call.given)
        and not needs_other_derivatives(call.tokens)
        and all(_is_plain_cache(call, index) for _, index in _kinds(call))
        and (call.mask is None or layout.valid is not None or _hides_nothing(call))
        and not call.has_prepared_mask
        and all(map(_passes_on, call.decoder.layers))
    )


def reaches(call: Call, layout: Layout, on_host: bool = True) -> dict[str, Reach]:
    """One for each kind of attention layer."""
    bounds: Any = None if layout.starts is None else layout.bounds()
    counts = None
    if has_indexer(call):
        arguments = call.config, call.tokens, layout.valid, call.cache
        counts = masking_utils.create_compression_mask(*arguments, cu_seq_lens_q=bounds)
    valid = layout.valid
    if on_host and not is_opaque(call.tokens):
        # Each layer reads them to cut the batch up, and would wait for an accelerator.
        valid, bounds = (None if each is None else each.cpu() for each in (valid, bounds))
    return {
        kind: Reach(valid, bounds, _window(call, kind), _used(call, index), counts)
        for kind, index in _kinds(call)
    }


def branch_masks(call: Call, row: Branches) -> dict[str, Any]:
    counts = torch.arange(row.text + 1)[None] if has_indexer(call) else None
    reach = partial(Reach, counts=counts, branches=row)
    return {kind: reach(window=_window(call, kind)) for kind, _ in _kinds(call)} | {LINEAR: row}


def packed_masks(call: Call, layout: Layout) -> dict[str, Tensor]:
    """The dense ones that transformers' SDPA and eager attention take."""
    (batch, length), device = call.tokens.shape[:2], call.tokens.device
    each = reaches(call, layout, on_host=False).items()
    masks = {kind: reach.dense(batch, length, length, device) for kind, reach in each}
    if call.attention != "eager":
        return masks
    lowest, dtype = torch.finfo(call.decoder.dtype).min, call.decoder.dtype
    return {kind: torch.where(sees, 0.0, lowest).to(dtype) for kind, sees in masks.items()}


def _kinds(call: Call) -> Iterator[tuple[str, int]]:
    """With the first layer of each."""
    kinds = call.config.layer_types
    return ((kind, kinds.index(kind)) for kind in dict.fromkeys(kinds) if kind != LINEAR)


def _window(call: Call, kind: str) -> int | None:
    return call.config.sliding_window if kind == "sliding_attention" else None


def _used(call: Call, index: int) -> int | None:
    if call.cache is None or not caches.is_static(call.cache, index):
        return None
    length = call.tokens.shape[1]
    _, first = call.cache.get_mask_sizes(length, index)
    return int(call.cache.get_seq_length(index) + length - first)


def _is_plain_cache(call: Call, index: int) -> bool:
    """A compiled graph cannot read how full a static one is."""
    return call.cache is None or (
        caches.holds_plain_keys(call.cache, index)
        and not (caches.is_static(call.cache, index) and is_opaque(call.tokens))
    )


def _hides_nothing(call: Call) -> bool:
    """For a mask in which no padding was found. The stock code makes what it can of odd shapes."""
    batch, length = call.tokens.shape[:2]
    return not call.has_prepared_mask and call.mask.shape == (batch, call.past + length)


def _passes_on(module: nn.Module) -> bool:
    """Whether a layer, or a wrapper of one, hands its mask to our attention and nothing else."""
    children: dict[str, Any] = own_modules(module)
    if hook_reads_keywords(module) or not is_stock(module):
        return False
    if isinstance(stand_in_of(module), FusedAttention):
        is_known = "indexer" not in children or counts_tokens(children["indexer"])
        return is_known and vars(module).get("is_causal", True) and is_in_place(module)
    inner = [children["self_attn"]] if "self_attn" in children else list(children.values())
    return "linear_attn" in children or (len(inner) == 1 and _passes_on(inner[0]))
