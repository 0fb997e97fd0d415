"""The decoder's prefill, on this rank's rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from ...models.caches import CACHE_KEYWORD
from ...models.patching.arguments import KEPT_ROWS, unknown_arguments
from ...models.patching.call import CACHE_NAMES, Call
from ...models.patching.chunks import can_cut, has_layers_in_place, run_in_chunks
from ...models.patching.decoder import gap_refusal, without_cache
from ...models.patching.layout import Layout
from ...models.patching.markers import MARKERS, read_layout
from ...models.patching.modules import is_stock
from ...models.patching.stand_in import stand_in_of
from ...models.patching.tracing import refuse_where
from ...models.plain_values import check_token_ids
from ...models.rope import depends_on_length
from ...ops.runtime.pytorch.gradients import wanted
from ...ops.runtime.torch_private import in_forward_mode
from ..backward_pass import refuse_gradients
from .entry import Entry, can_split
from .expert_parallel import split_experts
from .family import Parallelism, Prefill, replaced_forwards
from .obstacles import foreign_changes, name_in, refuse_lost_adapters
from .pack import Pack, gaps, kept_columns
from .segments import Segments
from .tensor_parallel import Sharder
from .training.averaging import (
    CarriedMixers,
    average_gradients,
    averaged,
    refuse_flat_parameters,
    watching_units,
)
from .training.loss import SCORED


class SplitDecoder(Entry):
    def step(self, given: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or stand_in_of(self.layer):
            return self.stock(**given)
        call = Call(self.layer, given)
        return self._whole(call, self._layout(call))

    def prefill(self, given: dict[str, Any]) -> Any:
        parallelism: Parallelism = self.model._parallelism
        call, replica = Call(self.layer, given).changed(KEPT_ROWS, SCORED), parallelism.replica
        self._check(call)
        layout, kept_rows, scored = self._layout(call), given.get(KEPT_ROWS, 0), given.get(SCORED)
        is_packed, has_gradients = layout.starts is not None, self._prepare_gradients(call)
        is_split = can_split(self.model, self._obstacles(call, layout, has_gradients, scored))
        # Split or whole, a rank gets back the gradient of only the labels that it scores.
        if call.given.get("inputs_embeds") is not None:
            call = call.changed(inputs_embeds=averaged(call.tokens, replica))
        if not is_split:
            with replaced_forwards(watching_units(self.layer, replica)):
                return self._whole(call if is_packed else call.changed(*MARKERS), layout)
        call = call.changed(*MARKERS)
        if is_packed or has_gradients or (parallelism.trains and not call.needs_cache):
            call = without_cache(call)
            return self._split_packed(call, layout, kept_columns(call, layout, scored), kept_rows)
        run = partial(self._split, kept_rows)
        size = parallelism.family.chunk_size(call, replica.cp.size())
        # Ranks may have different chips, and one alone may have a hook.
        if size := replica.least("a chunk's size", size if size and can_cut(call) else 0):
            return run_in_chunks(call, size, run, kept_rows)
        return run(call)

    def _whole(self, call: Call, layout: Layout) -> Any:
        if stand_in_of(self.layer) or (layout.valid is None and layout.starts is None):
            return self.stock(**call.given)
        if layout.starts is not None:
            raise ValueError("packed sequences that are not split need prefillkit.patch(model) too")
        return self.model._parallelism.family.run_padded(call, layout, self)

    def _split(self, kept_rows: int, call: Call) -> Any:
        parallelism: Parallelism = self.model._parallelism
        decoder: Any = self.layer
        cache = DynamicCache(config=decoder.config) if call.cache is None else call.cache
        prefill = begin_prefill(parallelism, decoder, call.tokens, call.mask, call.positions, cache)
        changes = {CACHE_KEYWORD: cache if call.returns_cache else None}
        call = call.changed(*CACHE_NAMES, position_ids=prefill.position_ids, **changes)
        with replaced_forwards(parallelism.family.mixers(decoder, prefill)):
            return self._on_own_rows(call, prefill.segments, kept_rows)

    def _split_packed(self, call: Call, layout: Layout, kept: Tensor, kept_rows: int) -> Any:
        parallelism: Parallelism = self.model._parallelism
        family, replica = parallelism.family, parallelism.replica
        _check_shapes(call.tokens, call.mask, call.positions, past=0)
        if call.mask is not None and call.mask.shape != kept.shape:
            raise ValueError(f"attention_mask is longer than the {kept.shape[1]} tokens")
        if call.positions is None:
            has_marks = layout.valid is not None or layout.starts is not None
            call = call.changed(position_ids=(layout if has_marks else Layout(kept)).positions())
        pack = Pack(layout, kept, replica.cp, parallelism.split)
        mixers = family.packed_mixers(self.layer, pack, replica.tp)
        if parallelism.trains:
            carried = CarriedMixers(mixers)
            with replaced_forwards(watching_units(self.layer, replica)):
                return self._on_own_rows(_with_noise(call), pack, kept_rows, carried)
        with replaced_forwards(mixers):
            return self._on_own_rows(call, pack, kept_rows)

    def _on_own_rows(
        self, call: Call, rows: Segments | Pack, kept_rows: int, mask: object = None
    ) -> Any:
        decoder, parallelism = self.layer, self.model._parallelism
        given = call.changed(
            position_ids=rows.shard(call.positions, dim=-1), return_dict=True
        ).given
        for name in ("input_ids", "inputs_embeds"):
            if given.get(name) is not None:
                given[name] = rows.shard(given[name])
        # The mixers know what each token sees, and a mapping stops the decoder from making masks.
        given["attention_mask"] = dict.fromkeys(decoder.config.layer_types, mask)
        with replaced_forwards(split_experts(decoder.layers)):
            # The stand-in of `patch` would take these rows for a batch of their own.
            outputs = type(decoder).forward(decoder, **given)
        if not parallelism.trains:
            refuse_gradients(outputs.last_hidden_state)  # A hook can ask for them on the way.
        _gather_outputs(outputs, rows, kept_rows)
        return outputs if call.option("return_dict") else outputs.to_tuple()

    def _prepare_gradients(self, call: Call) -> bool:
        """Returns whether the call has any."""
        parallelism: Parallelism = self.model._parallelism
        if not parallelism.trains:
            refuse_gradients(call.tokens, *self.layer.parameters())
            return False
        refuse_flat_parameters(self.model)
        average_gradients(self.model, parallelism.replica)
        return wanted(call.tokens, *self.layer.parameters())

    def _check(self, call: Call) -> None:
        tokens, parallelism = call.tokens, self.model._parallelism
        if call.given.get("inputs_embeds") is None:
            check_token_ids(tokens, self.model)
        elif not isinstance(tokens, Tensor) or tokens.ndim != 3:
            raise TypeError("inputs_embeds is not a [batch, tokens, width] tensor")
        if in_forward_mode():
            raise RuntimeError("context parallelism has no forward-mode derivative")
        refuse_lost_adapters(self.model)
        if parallelism.has_tp:
            # Only plans the cuts, which refuses what has been put on the shards since.
            parallelism.family.shard_weights(self.model, Sharder(parallelism.replica, self.model))

    def _layout(self, call: Call) -> Layout:
        layout = read_layout(call)
        reason = self.model._parallelism.family.cannot_skip_gaps(call.config)
        is_padded = layout.valid is not None and layout.starts is None
        if reason and is_padded and not call.has_prepared_mask:
            refuse_where(layout.gap_ends(), gap_refusal(reason))
        return layout

    def _obstacles(
        self, call: Call, layout: Layout, has_gradients: bool, scored: Tensor | None
    ) -> Iterator[str]:
        family, decoder = self.model._parallelism.family, self.layer
        if unknown := unknown_arguments(call.given):
            yield f"the argument {unknown}"
        if call.option("output_attentions"):
            yield "output_attentions"
        are_causal = (vars(module).get("is_causal", True) for module in decoder.modules())
        if not call.option("is_causal", True) or not all(are_causal):
            yield "is_causal=False"
        if not has_layers_in_place(decoder):
            yield "a layer whose layer_idx is not its place"
        if call.has_prepared_mask:
            yield "a custom attention mask"
        if call.cache is not None and not family.can_fill(call.cache):
            yield "a cache that records its past"
        if has_gradients and (call.cache is not None or call.given.get("use_cache")):
            yield "both gradients and a cache"
        if scored is not None and call.cache is None and (scored.cpu() & gaps(call, layout)).any():
            yield "a label that padding between two tokens predicts"
        if decoder.training and call.option("attention_dropout"):
            yield "attention dropout"
        if depends_on_length(decoder):
            yield "a rope whose frequencies depend on the length"
        if not is_stock(decoder):
            yield f"another library's forward on {name_in(self.model, decoder)}"
        yield from foreign_changes(self.model, decoder, *family.bypassed(decoder))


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
    _check_shapes(tokens, attention_mask, position_ids, past)
    if attention_mask is None:
        valid = torch.ones(batch, past + length, dtype=torch.bool, device=tokens.device)
    else:
        valid = attention_mask[:, : past + length].to(tokens.device, torch.bool)
    if position_ids is None:
        position_ids = parallelism.family.default_positions(decoder, valid, past)
    segments = Segments(length, parallelism.replica.cp, parallelism.split)
    tp = parallelism.replica.tp
    return Prefill(segments, parallelism.exchange, cache, past, valid, position_ids, tp)


def _with_noise(call: Call) -> Call:
    """NEFTune scales its noise by the length of the rows that it sees, so they must be whole."""
    embed = call.decoder.get_input_embeddings()
    if call.given.get("input_ids") is None or not hasattr(embed, "neftune_noise_alpha"):
        return call
    return call.changed("input_ids", inputs_embeds=embed(call.given["input_ids"]))


def _check_shapes(tokens: Tensor, mask: Tensor | None, positions: Tensor | None, past: int) -> None:
    batch, length = tokens.shape[:2]
    if 0 in (batch, length):
        raise ValueError("the input has no tokens, expected at least one")
    if mask is not None and (mask.shape[0] != batch or mask.shape[1] < past + length):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, expected "
            f"{(batch, past + length)} for {past} cached and {length} new tokens"
        )
    if positions is not None and (positions.ndim == 0 or positions.shape[-1] != length):
        raise ValueError(
            f"position_ids has shape {tuple(positions.shape)}, expected {length} in the last "
            "dimension: one for each new token"
        )


def _gather_outputs(outputs: Any, segments: Segments | Pack, kept_rows: int) -> None:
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
