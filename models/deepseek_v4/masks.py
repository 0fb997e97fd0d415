"""What a patched decoder hands its layers in the place of transformers' [tokens, tokens] masks."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.masking_utils import create_compression_mask

from ..patching.call import Call
from ..patching.modules import hook_reads_keywords, is_stock
from ..patching.stand_in import is_in_place

#: [B, cached + new] bool, or None if nothing is padding.
PADDING = "prefillkit_padding"
#: As the decoder's config has it now, which is where transformers reads it.
WINDOW = "prefillkit_window"
#: [B, new] each token's offset in its sequence, if they are packed.
OFFSETS = "prefillkit_offsets"
#: The `Branches` of a row that holds a trunk and its branches.
BRANCHES = "prefillkit_branches"


def has_compressors(config: Any) -> bool:
    return set(config.layer_types) != {"sliding_attention"}


def are_sparse(masks: object) -> bool:
    return isinstance(masks, dict) and PADDING in masks


def obstacle_to_sparse(call: Call) -> str | None:
    """Why all layers need transformers' own masks."""
    if call.option("output_attentions"):
        return "output_attentions"
    if not call.option("is_causal", True):
        return "is_causal=False"
    if call.attention != "eager":
        return f"the attention implementation {call.attention!r}"
    if not isinstance(call.cache, Cache | None):
        return "another library's cache"
    if call.has_prepared_mask:
        return "a prepared attention_mask"
    batch, length = call.tokens.shape[:2]
    if call.mask is not None and call.mask.shape != (batch, call.past + length):
        return "an attention_mask that is not as long as the cached and new tokens"
    for layer in call.decoder.layers:
        if not is_in_place(layer.self_attn) or not is_stock(layer):
            return "another library's forward on a layer or its attention"
        if hook_reads_keywords(layer) or hook_reads_keywords(layer.self_attn):
            return "a hook that takes the keywords of a layer or its attention"
    return None


def sparse_masks(call: Call) -> dict[str, Any]:
    config, tokens = call.config, call.tokens
    valid = None if call.mask is None else call.mask.to(tokens.device, torch.bool)
    masks = {PADDING: valid, WINDOW: config.sliding_window}
    if has_compressors(config):
        masks["compression"] = create_compression_mask(config, tokens, valid, call.cache)
    return masks


def packed_masks(call: Call, valid: Tensor | None, offsets: Tensor) -> dict[str, Any]:
    return {PADDING: valid, WINDOW: call.config.sliding_window, OFFSETS: offsets}
