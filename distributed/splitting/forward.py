"""The decoder's prefill, on this rank's rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from ...models.caches import CACHE_KEYWORD
from ...models.patching.arguments import unknown_arguments
from ...models.patching.call import CACHE_NAMES, Call
from ...models.patching.decoder import gap_refusal
from ...models.patching.layout import Layout
from ...models.patching.markers import MARKERS, read_layout
from ...models.patching.modules import is_stock
from ...models.patching.stand_in import fallbacks_of, stand_in_of
from ...models.patching.tracing import refuse_where
from ...models.plain_values import check_token_ids
from ...models.rope import depends_on_length
from ...ops.runtime.torch_private import in_forward_mode
from ..backward_pass import refuse_gradients
from .entry import KEPT_ROWS, Entry
from .expert_parallel import split_experts
from .family import Parallelism, Prefill, replaced_forwards
from .obstacles import foreign_changes, name_in, refuse_lost_adapters
from .segments import Segments
from .tensor_parallel import Sharder

_PACKED = (
    "context parallelism does not take packed sequences, which position_ids, attention_mask, "
    "seq_idx or cu_seq_lens mark here; expected one sequence a row, with an attention_mask"
)


class SplitDecoder(Entry):
    def step(self, given: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or stand_in_of(self.layer):
            return self.stock(**given)
        call = Call(self.layer, given)
        return self._whole(call, self._layout(call))

    def prefill(self, given: dict[str, Any]) -> Any:
        parallelism: Parallelism = self.model._parallelism
        call = Call(self.layer, given).changed(KEPT_ROWS)
        self._check(call)
        layout, call = self._layout(call), call.changed(*MARKERS)
        if not can_split(self.model, self._obstacles(call)):
            return self._whole(call, layout)
        kept_rows = given.get(KEPT_ROWS, 0)
        run = partial(self._split, kept_rows)
        return parallelism.family.run_prefill(call, parallelism.replica, kept_rows, run)

    def _whole(self, call: Call, layout: Layout) -> Any:
        if layout.valid is None or stand_in_of(self.layer):
            return self.stock(**call.given)
        return self.model._parallelism.family.run_padded(call, layout, self)

    def _split(self, kept_rows: int, call: Call) -> Any:
        parallelism: Parallelism = self.model._parallelism
        decoder: Any = self.layer
        cache = DynamicCache(config=decoder.config) if call.cache is None else call.cache
        prefill = begin_prefill(parallelism, decoder, call.tokens, call.mask, call.positions, cache)
        segments, given = prefill.segments, call.changed(*CACHE_NAMES).given
        for name in ("input_ids", "inputs_embeds"):
            if given.get(name) is not None:
                given[name] = segments.shard(given[name])
        given |= {
            "position_ids": segments.shard(prefill.position_ids, dim=-1),
            # The mixers make their own masks, and a mapping stops the decoder from making any.
            "attention_mask": dict.fromkeys(decoder.config.layer_types),
            CACHE_KEYWORD: cache if call.returns_cache else None,
            "return_dict": True,
        }
        mixers = parallelism.family.mixers(decoder, prefill)
        with replaced_forwards({**mixers, **split_experts(decoder.layers)}):
            outputs = self.stock(**given)
        _gather_outputs(outputs, segments, kept_rows)
        return outputs if call.option("return_dict") else outputs.to_tuple()

    def _check(self, call: Call) -> None:
        tokens, parallelism = call.tokens, self.model._parallelism
        if call.given.get("inputs_embeds") is None:
            check_token_ids(tokens, self.model)
        elif not isinstance(tokens, Tensor) or tokens.ndim != 3:
            raise TypeError("inputs_embeds is not a [batch, tokens, width] tensor")
        refuse_gradients(tokens, *self.layer.parameters())
        if in_forward_mode():
            raise RuntimeError("context parallelism has no forward-mode derivative")
        refuse_lost_adapters(self.model)
        if parallelism.has_tp:
            # Only plans the cuts, which refuses what has been put on the shards since.
            parallelism.family.shard_weights(self.model, Sharder(parallelism.replica, self.model))

    def _layout(self, call: Call) -> Layout:
        layout = read_layout(call)
        if layout.starts is not None:
            raise ValueError(_PACKED)
        reason = self.model._parallelism.family.cannot_skip_gaps
        if reason and layout.valid is not None and not call.has_prepared_mask:
            refuse_where(layout.gap_ends(), gap_refusal(reason))
        return layout

    def _obstacles(self, call: Call) -> Iterator[str]:
        family, decoder = self.model._parallelism.family, self.layer
        if unknown := unknown_arguments(call.given):
            yield f"the argument {unknown}"
        if call.option("output_attentions"):
            yield "output_attentions"
        if not call.option("is_causal", True):
            yield "is_causal=False"
        if call.has_prepared_mask:
            yield "a custom attention mask"
        if call.cache is not None and not family.can_fill(call.cache):
            yield "a cache that records its past"
        if decoder.training and call.option("attention_dropout"):
            yield "attention dropout"
        if depends_on_length(decoder):
            yield "a rope whose frequencies depend on the length"
        if not is_stock(decoder):
            yield f"another library's forward on {name_in(self.model, decoder)}"
        yield from foreign_changes(self.model, decoder, *family.bypassed(decoder))


def can_split(model: Any, obstacles: Iterator[str]) -> bool:
    """If there is an obstacle, say that every rank will run the whole prefill."""
    parallelism: Parallelism = model._parallelism
    obstacle = next(obstacles, None)
    parallelism.replica.require_same("a prefill", {"what keeps it from being split": obstacle})
    if obstacle:
        fallbacks = fallbacks_of(parallelism.family.decoder(model))
        fallbacks.tell(f"a prefill with {obstacle} is not split over CP ranks")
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
