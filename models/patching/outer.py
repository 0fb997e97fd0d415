"""The stand-in of a model around a decoder, for the little that it does with sequences itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.masking_utils import create_masks_for_generate

from ...ops.runtime.torch_private import is_compiled_in_place
from ..caches import HELD_TOKENS, OWN_OFFSET
from .arguments import KEPT_ROWS
from .call import Call, by_name, cache_in, positional_names, tokens_in
from .classes import class_name
from .fallbacks import Fallbacks
from .layout import Layout
from .markers import read_layout
from .modules import is_stock
from .stand_in import StandIn, is_in_place, stand_in_of
from .tokenwise import is_blind_to_cuts
from .tracing import refuse_where

GRIDS = ("image_grid_thw", "video_grid_thw")


class OuterModel(StandIn):
    """A model with a head, or one that puts images among the tokens."""

    methods = (
        *StandIn.methods,
        ("create_masks_for_generate", "masks_for_generate"),
        ("_prepare_position_ids_for_generation", "positions_for_generate"),
        ("_get_candidate_generator", "candidates_for_generate"),
    )

    def run(self, *args: Any, **kwargs: Any) -> Any:
        decoder = self.layer.get_decoder()
        if hasattr(cache_in(kwargs), HELD_TOKENS):
            delattr(cache_in(kwargs), HELD_TOKENS)
        if _reads_last_rows(self.layer, decoder, args[0] if args else tokens_in(kwargs), kwargs):
            kwargs[KEPT_ROWS] = kwargs["logits_to_keep"]
        refusal = _refusal(self.layer, decoder)
        # It makes positions for images, and for embeddings from those of an earlier call.
        makes_positions = hasattr(self.layer, "get_rope_index") and (
            any(kwargs.get(name) is not None for name in (*GRIDS, "inputs_embeds"))
            or (kwargs.get("position_ids") is None and hasattr(cache_in(kwargs), OWN_OFFSET))
        )
        if not (refusal or makes_positions or Call(decoder, kwargs).option("output_router_logits")):
            return self.stock(*args, **kwargs)
        if (given := by_name(positional_names(self.layer), args, kwargs)) is None:
            return self.stock(*args, **kwargs)
        layout = read_layout(call := Call(decoder, given))
        if layout.starts is not None and refusal:
            refuse_where(layout.later_starts(), f"packed sequences came to {refusal}")
        elif layout.starts is not None:
            if call.mask is not None and not call.has_prepared_mask:
                # The routers' loss would weigh each token by its number in the mask.
                given["attention_mask"] = call.mask != 0
            if given.get("seq_idx") is None:
                given["seq_idx"] = layout.numbers()
        if makes_positions:
            given["position_ids"] = _positions(self.layer, call, layout)
        return self.stock(**given)

    def masks_for_generate(self, **inputs: Any) -> Any:
        """For a static cache, `generate` would hide the padding in masks of every query and key."""
        mask, model = inputs["attention_mask"], self.layer
        is_step = inputs["inputs_embeds"].shape[1] == 1
        is_compiled = "_compiled_call" in vars(model) or is_compiled_in_place(model)
        may_be_compiled = is_compiled or not is_in_place(model)
        # A compiled step wants masks that do not grow.
        if is_step and may_be_compiled and (mask is None or mask[:, -1].all()):
            return create_masks_for_generate(**inputs)
        return mask

    def positions_for_generate(self, inputs: Tensor, keywords: dict[str, Any]) -> Any:
        refuse_right_padding(keywords)
        _refuse_another_prompt(inputs, keywords)
        if hasattr(self.layer.base_model, "get_rope_index") and hasattr(
            cache_in(keywords), OWN_OFFSET
        ):
            kinds, past = keywords.get("mm_token_type_ids"), cache_in(keywords).get_seq_length()
            has_images = kinds is not None and bool(kinds[:, past:].any())
            if (offset := _own_offset(cache_in(keywords), has_images)) is not None:
                plain: Any = GenerationMixin._prepare_position_ids_for_generation
                return plain(self.layer, inputs, keywords)[None] + offset
        return type(self.layer)._prepare_position_ids_for_generation(self.layer, inputs, keywords)

    def candidates_for_generate(self, *args: Any, **kwargs: Any) -> Any:
        cache = cache_in(kwargs.get("model_kwargs", {}))
        if hasattr(cache, OWN_OFFSET) and cache.get_seq_length():
            raise ValueError(
                "assisted decoding and prompt lookup run the whole prompt again on top of a "
                "PrefixCache's cache; expected one or the other"
            )
        return type(self.layer)._get_candidate_generator(self.layer, *args, **kwargs)


def install_around(model: nn.Module, is_decoder: Callable[[nn.Module], bool]) -> None:
    models: list[Any] = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    for each in models:
        if not is_decoder(each) and is_decoder(each.get_decoder()):
            OuterModel.install(each)


def tell_of_foreign(
    model: nn.Module, matters: Callable[[nn.Module], bool], fallbacks: Fallbacks
) -> None:
    modules = model.named_modules()
    if kept := [name or class_name(m) for name, m in modules if matters(m) and not is_stock(m)]:
        names = ", ".join(kept)
        fallbacks.tell(f"prefillkit left unfused what has another library's forward: {names}")


def refuse_right_padding(keywords: dict[str, Any]) -> None:
    """`generate` would go on from the logits and the position of a row's last column."""
    mask = keywords.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return
    # An assistant is given no mask, so it takes an accepted pad token for padding.
    if len(mask) > 1 or cache_in(keywords) is None:
        refuse_where(
            (mask[:, -1:] == 0) & mask.any(1, keepdim=True),
            "attention_mask ends in padding, which generate would continue; "
            "expected left padding, as a tokenizer gives with padding_side='left'",
        )


def _refuse_another_prompt(inputs: Tensor, keywords: dict[str, Any]) -> None:
    """`generate` skips as many of a whole prompt's tokens as the cache has, whatever they are."""
    cache, mask = cache_in(keywords), keywords.get("attention_mask")
    held = getattr(cache, HELD_TOKENS, None)
    if held is None or inputs.ndim != 2 or (count := held.shape[1]) != cache.get_seq_length():
        return
    # Under a longer mask, they are only the new ones.
    is_whole = mask is None or mask.shape[-1] == inputs.shape[1]
    if is_whole and (inputs.shape[1] <= count or (inputs[:, :count] != held.to(inputs)).any()):
        raise ValueError(
            f"input_ids do not continue the {count} tokens that the cache holds; "
            "expected the prompt that PrefixCache.prefill was given"
        )


def _reads_last_rows(model: Any, decoder: Any, tokens: object, given: dict[str, Any]) -> bool:
    """Whether nobody sees more of a long prompt's hidden states than the head does."""
    return (
        not torch.compiler.is_compiling()
        and isinstance(tokens, Tensor)
        and tokens.shape[1:2].numel() > 1
        and type(kept := given.get("logits_to_keep")) is int
        and kept > 0
        and hasattr(model, "lm_head")
        and all(map(is_blind_to_cuts, (model.base_model, decoder)))
    )


def _refusal(model: nn.Module, decoder: nn.Module) -> str | None:
    """What would let packed sequences run together in this model."""
    if stand_in_of(decoder) is None:
        return "a decoder with another library's forward"
    if class_name(model).endswith("ForSequenceClassification"):
        return "a classifier, which gives one score for a row"
    return None


def _own_offset(cache: Any, has_new_images: bool) -> Tensor | None:
    """With more images, or once the cache is reset, the model keeps the offset again."""
    if hasattr(cache, OWN_OFFSET) and (has_new_images or not cache.get_seq_length()):
        delattr(cache, OWN_OFFSET)
    return getattr(cache, OWN_OFFSET, None)


def _positions(model: Any, call: Call, layout: Layout) -> Tensor | None:
    """A collator counts an image's tokens as it counts text."""
    positions: Tensor | None = call.positions
    has_images = any(call.given.get(name) is not None for name in GRIDS)
    if (offset := _own_offset(call.cache, has_images)) is not None and positions is None:
        length = call.tokens.shape[1]
        columns = torch.arange(call.past, call.past + length, device=offset.device)[None]
        return (columns if layout.valid is None else layout.positions()[:, -length:]) + offset
    if not has_images or (positions is not None and positions.ndim == 3):
        return layout.positions() if positions is None and layout.starts is not None else positions
    if layout.starts is not None:
        grids: Tensor = _grid_positions(model, call.given, layout)
        return grids
    has_grids = all(call.given.get(name) is not None for name in ("input_ids", "mm_token_type_ids"))
    if positions is None or not has_grids or call.past:
        return positions
    is_count = positions.equal(torch.arange(positions.shape[1]).to(positions).expand_as(positions))
    return None if is_count else positions


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _grid_positions(model: Any, given: dict[str, Any], layout: Layout) -> Tensor:
    """[4, B, T]: the plain positions, and the three that each sequence has alone."""
    kinds = given.get("mm_token_type_ids")
    if kinds is None:
        raise ValueError("packed sequences with images came without mm_token_type_ids")
    # They go in one row, each after a token of text, from whose position it then counts.
    numbers = layout.numbers().flatten().long()
    columns = torch.arange(len(numbers), device=numbers.device) + numbers + 1
    row = kinds.new_zeros(1, int(columns[-1]) + 1).long()
    mask = torch.ones_like(row)
    row[0, columns] = kinds.flatten().long()
    if layout.valid is not None:
        mask[0, columns] = layout.valid.flatten().long()
    grids = {name: given.get(name) for name in GRIDS}
    found = model.get_rope_index(row, mm_token_type_ids=row, attention_mask=mask, **grids)[0][:, 0]
    origins = found[:, columns - layout.offsets().flatten() - 1] + 1
    rotation = (found[:, columns] - origins).clamp_min(0).view(3, *kinds.shape)
    return torch.cat([layout.positions()[None], rotation])
