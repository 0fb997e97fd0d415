"""A long prompt on the CPU, a chunk at a time, so that its activations do not grow with it."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from .. import caches
from ..growing import reserving
from ..rope import depends_on_length
from .arguments import KEPT_ROWS
from .call import CACHE_NAMES, PER_TOKEN, Call
from .tokenwise import is_blind_to_cuts

_FOR_EACH_LAYER = ("output_hidden_states", "output_router_logits", "output_attentions")


def can_cut(call: Call) -> bool:
    """Whether nothing could tell chunks from one call."""
    decoder = call.decoder
    return (
        not decoder.training
        and not any(map(call.option, _FOR_EACH_LAYER))
        and _is_plain(call.cache, len(decoder.layers))
        and has_layers_in_place(decoder)
        and _fits(call)
        and not depends_on_length(decoder)
        and all(is_blind_to_cuts(module) for module in decoder.modules() if module is not decoder)
    )


def has_layers_in_place(decoder: Any) -> bool:
    """Pruned or repeated layers keep their old places in a cache, and so run only without one."""
    return all(
        vars(module).get("layer_idx", place) == place
        for place, layer in enumerate(decoder.layers)
        for module in layer.modules()
    )


def run_in_chunks(call: Call, size: int, run: Callable[[Call], Any], kept_rows: int = 0) -> Any:
    """With `kept_rows`, or the call's own, only that many last rows are returned."""
    length, past = call.tokens.shape[1], call.past
    kept_rows = kept_rows or call.given.get(KEPT_ROWS, 0)
    cache = DynamicCache(config=call.config) if call.cache is None else call.cache
    shared = call.changed(*CACHE_NAMES, **{caches.CACHE_KEYWORD: cache}, return_dict=True)
    with reserving(cache, past + length):
        for start in range(0, length, size):
            end = min(start + size, length)
            part = {name: t.narrow(dim, start, end - start) for name, t, dim in _per_token(call)}
            if call.mask is not None:
                part["attention_mask"] = call.mask[:, : past + end]
            outputs = run(shared.changed(**part))
            kind, rows = type(outputs), outputs.last_hidden_state
            if not start:
                hidden = rows.new_empty(len(rows), 0 if kept_rows else length, rows.shape[2])
            if kept_rows:
                hidden = torch.cat([hidden, rows[:, -kept_rows:]], dim=1)[:, -kept_rows:]
            else:
                hidden[:, start:end] = rows
            del outputs, rows
    outputs = kind(hidden, **{caches.CACHE_KEYWORD: cache if call.returns_cache else None})
    return outputs if call.option("return_dict") else outputs.to_tuple()


def _per_token(call: Call) -> Iterator[tuple[str, Tensor, int]]:
    """With the dimension of the tokens."""
    named = ((name, call.given.get(name), dim + 1) for name, dim in PER_TOKEN.items())
    return ((name, value, dim) for name, value, dim in named if value is not None)


def _is_plain(cache: Any, layers: int) -> bool:
    if type(cache) is not DynamicCache:
        return cache is None
    is_recording = (caches.is_recording(cache, index) for index in range(layers))
    return len(cache.layers) == layers and not any(is_recording)


def _fits(call: Call) -> bool:
    """Bad input must raise before the first chunk has changed the cache."""
    tokens = call.tokens
    if any(t.ndim < 2 or t.shape[dim] != tokens.shape[1] for _, t, dim in _per_token(call)):
        return False
    if call.mask is not None and call.mask.shape[1] < call.past + tokens.shape[1]:
        return False
    return tokens.ndim > 2 or bool(0 <= tokens.min() <= tokens.max() < call.config.vocab_size)
