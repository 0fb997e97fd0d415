"""The stand-ins that `patch` gives DeepSeek-V4: its decoder's, its layers' and their attention's.

transformers' decoder makes a [tokens, tokens] mask. Ours passes down the padding in its place, and
a layer that is given anything else runs the stock code.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.masking_utils import create_compression_mask, create_sliding_window_causal_mask

from ...ops.runtime.pytorch.checks import in_forward_mode
from ..patching.arguments import DECODER_KEYWORDS, INERT_IN_DECODERS, Arguments
from ..patching.derivatives import needs_gradients
from ..patching.modules import is_hooked, is_stock
from ..patching.stand_in import StandIn, forward_attribute
from .attention import View, attend, skipped_modules
from .chunks import can_cut, chunk_size, run_in_chunks
from .connections import run_layer
from .request import CACHE_NAMES, Request
from .streams import extend_stream, kv_rows, streams_of

ARGUMENTS = Arguments((*DECODER_KEYWORDS, *CACHE_NAMES), inert=INERT_IN_DECODERS)
_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")
#: Among a layer's masks: [B, cached + new] bool, or None if nothing is padding.
_PADDING = "prefillkit_padding"


class SparseDecoder(StandIn):
    """Stands in for the forward of a DeepseekV4Model."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(_POSITIONAL, args, strict=False)), **kwargs}
        # The stock code words the error for an argument too many.
        if torch.compiler.is_compiling() or len(given) != len(args) + len(kwargs):
            return self.stock(*args, **kwargs)
        if unknown := ", ".join(ARGUMENTS.for_stock(given)):
            message = f"prefillkit does not know {unknown}, so the slower stock attention runs"
            warnings.warn(message, stacklevel=1)
        elif (masks := self._masks(request := Request(self.layer.config, given))) is not None:
            if (size := chunk_size(self.layer, request.tokens)) and can_cut(self.layer, request):
                return run_in_chunks(request, size, self._run_chunk)
            return self.stock(**given | {"attention_mask": masks})
        return self.stock(*args, **kwargs)

    def _run_chunk(self, given: dict[str, Any]) -> Any:
        masks = self._masks(Request(self.layer.config, given))
        return self.stock(**given | {"attention_mask": masks})

    def _masks(self, request: Request) -> dict[str, Tensor | None] | None:
        if request.option("output_attentions") or not request.option("is_causal", True):
            return None
        padding, positions = request.given.get("attention_mask"), request.given.get("position_ids")
        tokens, cache, is_uncached = request.tokens, request.cache, not request.option("use_cache")
        # Here transformers starts a new sequence at each jump.
        may_be_packed = padding is None and cache is None and (is_uncached or self.layer.training)
        if may_be_packed and isinstance(positions, Tensor) and (positions.diff() != 1).any():
            return None
        return sparse_masks(self.layer, tokens, padding, cache)


def sparse_masks(
    decoder: Any, tokens: object, padding: object, cache: object
) -> dict[str, Tensor | None] | None:
    """The masks for layers that run `SparseAttention`, or None if they need transformers' own."""
    config = decoder.config
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or not tokens.numel():
        return None
    if config._attn_implementation not in ("eager", None) or not getattr(config, "is_causal", True):
        return None
    if not isinstance(cache, Cache | None) or not all(map(_takes_padding, decoder.layers)):
        return None
    columns = tokens.shape[1] + (0 if cache is None else int(cache.get_seq_length()))
    valid = None
    if padding is not None:
        if not isinstance(padding, Tensor) or padding.shape != (len(tokens), columns):
            return None
        valid = padding.to(tokens.device, torch.bool)
    masks = {_PADDING: valid}
    if set(config.layer_types) != {"sliding_attention"}:
        masks["compression"] = create_compression_mask(config, tokens, padding, cache)
    return masks


def _is_sparse(layer: nn.Module) -> bool:
    forward = vars(layer).get(forward_attribute(layer))
    return isinstance(forward, SparseAttention) and forward.replaced is type(layer).forward


def _takes_padding(layer: Any) -> bool:
    """Whether nothing else reads the masks on their way. A hook sees them only among keywords."""
    hooks = (m._forward_pre_hooks_with_kwargs for m in (layer, layer.self_attn))
    return _is_sparse(layer.self_attn) and is_stock(layer) and not any(hooks)


def _has_padding(masks: object) -> bool:
    return isinstance(masks, dict) and _PADDING in masks


class FusedLayer(StandIn):
    """Stands in for the forward of a DeepseekV4DecoderLayer, whose decoder vets the keywords."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or not _has_padding(kwargs.get("attention_mask")):
            return self.stock(*args, **kwargs)
        return run_layer(self.layer, *args, **kwargs)


class SparseAttention(StandIn):
    """Stands in for the forward of a DeepseekV4Attention. The decoder has vetted its keywords."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if not _has_padding(kwargs.get("attention_mask")):
            return self.stock(*args, **kwargs)
        layer, masks = self.layer, kwargs["attention_mask"]
        hidden, cache, valid = kwargs["hidden_states"], kwargs.get("cache"), masks[_PADDING]
        if _needs_stock(layer, hidden, cache):
            index = layer.layer_idx
            dense = create_sliding_window_causal_mask(
                layer.config, hidden, valid, cache, layer_idx=index
            )
            masks = {**masks, "sliding_attention": dense}
            return self.stock(*args, **kwargs | {"attention_mask": masks})

        rotation = kwargs["position_embeddings"][layer.rope_layer_type]
        rows = _extend_window(layer, hidden, rotation, cache)
        mask: Any = masks.get("compression")
        streams = {
            name: extend_stream(name, module, hidden, mask, cache)
            for name, module in streams_of(layer).items()
        }
        counts = mask[:, -(hidden.shape[1] + 1) :] if streams else None
        heads = attend(layer, hidden, rotation, View(rows, valid, streams, counts))
        return layer.o_b_proj(heads), None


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


def _needs_stock(layer: Any, hidden: Tensor, cache: Any) -> bool:
    # A hook would see a tile at a time, or nothing. Only o_b_proj is called as it always is.
    if any(is_hooked(m) for m in layer.modules() if m is not layer and m is not layer.o_b_proj):
        return True
    # accelerate's wrapper brings in offloaded weights when the module is called.
    if any(forward_attribute(m) != "forward" or not is_stock(m) for m in skipped_modules(layer)):
        return True
    if layer.training and layer.attention_dropout:
        return True
    if not torch.is_grad_enabled():
        return in_forward_mode()
    return needs_gradients(hidden, *layer.parameters(), *_cached(cache, layer.layer_idx))


def _cached(cache: Any, index: int) -> list[Tensor]:
    """Prefix tuning trains what the cache holds."""
    held = vars(cache.layers[index]).values() if index < len(getattr(cache, "layers", ())) else ()
    values = (v for each in held for v in (each.values() if isinstance(each, dict) else [each]))
    return [value for value in values if isinstance(value, Tensor)]
