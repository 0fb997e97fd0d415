"""The decoder's prefill, on this rank's rows."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from ...models.caches import CACHE_KEYWORD
from ...models.checks import check_token_ids
from ...models.patching.modules import is_stock
from ...ops.runtime.pytorch.checks import in_forward_mode
from ..gradients import refuse_gradients
from .entry import KEPT_ROWS, Entry, cache_in, tokens_in
from .expert_parallel import split_experts
from .family import PACKED, Parallelism, Prefill, replaced_forwards
from .obstacles import foreign_changes, name_in, refuse_lost_adapters
from .segments import Segments
from .tensor_parallel import Sharder


class SplitDecoder(Entry):
    def prefill(self, given: dict[str, Any]) -> Any:
        parallelism: Parallelism = self.model._parallelism
        kept_rows, cache = given.pop(KEPT_ROWS, 0), cache_in(given)
        given.pop("past_key_values", None)
        given[CACHE_KEYWORD] = cache
        self._check(given)
        if not can_split(parallelism, self._obstacles(given)):
            return self.stock(**given)
        run = partial(self._split, kept_rows)
        return parallelism.family.run_prefill(
            self.layer, given, parallelism.replica, kept_rows, run
        )

    def _split(self, kept_rows: int, given: dict[str, Any]) -> Any:
        parallelism: Parallelism = self.model._parallelism
        decoder: Any = self.layer
        tokens, cache = tokens_in(given), cache_in(given)
        returns_cache = cache is not None or self._option(given, "use_cache")
        returns_dict = self._option(given, "return_dict")
        cache = DynamicCache(config=decoder.config) if cache is None else cache
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        prefill = begin_prefill(parallelism, decoder, tokens, mask, positions, cache)
        segments = prefill.segments
        for name in ("input_ids", "inputs_embeds"):
            if given.get(name) is not None:
                given[name] = segments.shard(given[name])
        given |= {
            "position_ids": segments.shard(prefill.position_ids, dim=-1),
            # The mixers make their own masks, and a mapping stops the decoder from making any.
            "attention_mask": dict.fromkeys(decoder.config.layer_types),
            CACHE_KEYWORD: cache if returns_cache else None,
            "return_dict": True,
        }
        mixers = parallelism.family.mixers(decoder, prefill)
        with replaced_forwards({**mixers, **split_experts(decoder.layers)}):
            outputs = self.stock(**given)
        _gather_outputs(outputs, segments, kept_rows)
        return outputs if returns_dict else outputs.to_tuple()

    def _check(self, given: dict[str, Any]) -> None:
        tokens, parallelism = tokens_in(given), self.model._parallelism
        if given.get("inputs_embeds") is None:
            check_token_ids(tokens, self.model)
        elif not isinstance(tokens, Tensor) or tokens.ndim != 3:
            raise TypeError("inputs_embeds is not a [batch, tokens, width] tensor")
        refuse_gradients(tokens, *self.layer.parameters())
        if in_forward_mode():
            raise RuntimeError("context parallelism has no forward-mode derivative")
        if (_position_steps(given) <= 0).any():
            raise ValueError(f"position_ids that restart are not supported: {PACKED}")
        refuse_lost_adapters(self.model)
        if parallelism.has_tp:
            # Only plans the cuts, which refuses what has been put on the shards since.
            parallelism.family.shard_weights(self.model, Sharder(parallelism.replica, self.model))

    def _obstacles(self, given: dict[str, Any]) -> Iterator[str]:
        family, decoder = self.model._parallelism.family, self.layer
        mask, cache = given.get("attention_mask"), given[CACHE_KEYWORD]
        yield from (f"the argument {name}" for name in family.arguments.for_stock(given))
        if self._option(given, "output_attentions"):
            yield "output_attentions"
        is_causal = given.get("is_causal")
        if not (getattr(decoder.config, "is_causal", True) if is_causal is None else is_causal):
            yield "is_causal=False"
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
            yield "a custom attention mask"
        if cache is not None and not family.can_fill(cache):
            yield "a cache that records its past"
        # These are the cases in which the stock attention starts a new sequence at a jump.
        is_uncached = cache is None and not self._option(given, "use_cache")
        is_flash = "flash" in (self._option({}, "_attn_implementation") or "")
        if (is_uncached or is_flash) and (_position_steps(given) != 1).any():
            yield "position_ids that jump"
        if decoder.training and self._option({}, "attention_dropout"):
            yield "attention dropout"
        if not is_stock(decoder):
            yield f"another library's forward on {name_in(self.model, decoder)}"
        yield from foreign_changes(self.model, decoder, *family.bypassed(decoder))

    def _option(self, given: dict[str, Any], name: str) -> Any:
        value = given.get(name)
        return getattr(self.layer.config, name, None) if value is None else value


def can_split(parallelism: Parallelism, obstacles: Iterator[str]) -> bool:
    """If there is an obstacle, warn that every rank will run the whole prefill."""
    obstacle = next(obstacles, None)
    parallelism.replica.require_same("a prefill", {"what keeps it from being split": obstacle})
    if obstacle:
        warnings.warn(f"a prefill with {obstacle} is not split over CP ranks", stacklevel=1)
    return obstacle is None


def begin_prefill(
    parallelism: Parallelism,
    decoder: Any,
    tokens: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    cache: Cache,
) -> Prefill:
    """Check a prefill's inputs, which every rank is known to share, and cut it into pieces."""
    (batch, length), past = tokens.shape[:2], int(cache.get_seq_length())
    if 0 in (batch, length):
        raise ValueError("the input has no tokens, expected at least one")
    if attention_mask is None:
        valid = torch.ones(batch, past + length, dtype=torch.bool, device=tokens.device)
    elif attention_mask.shape[0] != batch or attention_mask.shape[1] < past + length:
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}, expected "
            f"{(batch, past + length)} for {past} cached and {length} new tokens"
        )
    else:
        valid = attention_mask[:, : past + length].to(tokens.device, torch.bool)
    if position_ids is None:
        position_ids = parallelism.family.default_positions(decoder, valid, past)
    elif position_ids.ndim == 0 or position_ids.shape[-1] != length:
        raise ValueError(
            f"position_ids has shape {tuple(position_ids.shape)}, expected {length} in the last "
            "dimension: one for each new token"
        )
    segments = Segments(length, parallelism.replica.cp, parallelism.split)
    tp = parallelism.replica.tp
    return Prefill(segments, parallelism.exchange, cache, past, valid, position_ids, tp)


def _position_steps(given: dict[str, Any]) -> Tensor:
    """From each position to the next, where these could mark sequences: without a mask."""
    positions: Tensor | None = given.get("position_ids")
    if positions is None or given.get("attention_mask") is not None:
        return torch.ones(0)
    # Multimodal positions repeat within an image, but a fourth, first row counts plain tokens.
    if positions.ndim == 3 and len(positions) == 4:
        positions = positions[0]
    return positions.diff(dim=1) if positions.ndim == 2 else torch.ones(0)


def _gather_outputs(outputs: Any, segments: Segments, kept_rows: int) -> None:
    batch = outputs.last_hidden_state.shape[0]
    outputs.last_hidden_state = segments.gather_last(outputs.last_hidden_state, kept_rows)
    if outputs.get("hidden_states"):
        outputs.hidden_states = tuple(
            None if rows is None else segments.gather(rows) for rows in outputs.hidden_states
        )
    if outputs.get("router_logits"):
        outputs.router_logits = tuple(
            segments.gather(rows.unflatten(0, (batch, -1))).flatten(0, 1)
            for rows in outputs.router_logits
        )
