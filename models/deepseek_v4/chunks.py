"""A long prompt on the CPU, a chunk at a time, so that its activations do not grow with it."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache

from ..patching.call import CACHE_NAMES, Call
from ..patching.tokenwise import is_blind_to_cuts
from ..rope import depends_on_length

#: The size of one copy of a chunk's streams on a rank: 1,024 tokens of V4-Flash in fp32. Smaller
#: chunks would leave each expert too few tokens.
_STREAM_BYTES = 64 << 20
_LEAST_COLUMNS = 128
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids")


def chunk_size(call: Call, ranks: int = 1) -> int | None:
    """None if the prompt is short, or not on the CPU."""
    config, tokens = call.config, call.tokens
    column_bytes = len(tokens) * config.hc_mult * config.hidden_size * call.decoder.dtype.itemsize
    size = max(_STREAM_BYTES // column_bytes, _LEAST_COLUMNS) * ranks
    return size if tokens.shape[1] > size and tokens.is_cpu else None


def can_cut(call: Call) -> bool:
    """Whether nothing could tell chunks from one call."""
    decoder = call.decoder
    return (
        not decoder.training
        and not call.option("output_hidden_states")
        and not call.option("output_router_logits")
        and _is_plain(call.cache, len(decoder.layers))
        and _fits(call)
        and not depends_on_length(decoder)
        and all(is_blind_to_cuts(module) for module in decoder.modules() if module is not decoder)
    )


def run_in_chunks(call: Call, size: int, run: Callable[[Call], Any], kept_rows: int = 0) -> Any:
    """With `kept_rows`, `run` returns only that many last rows, and so does this."""
    given, length, past = call.given, call.tokens.shape[1], call.past
    cache = DynamicCache(config=call.config) if call.cache is None else call.cache
    shared = call.changed(*CACHE_NAMES, cache=cache, return_dict=True)
    for start in range(0, length, size):
        end = min(start + size, length)
        part = {n: given[n][:, start:end] for n in _PER_TOKEN if given.get(n) is not None}
        if call.mask is not None:
            part["attention_mask"] = call.mask[:, : past + end]
        outputs = run(shared.changed(**part))
        rows = outputs.last_hidden_state
        if not start:
            hidden = rows.new_empty(len(rows), 0 if kept_rows else length, rows.shape[2])
        if kept_rows:
            hidden = torch.cat([hidden, rows], dim=1)[:, -kept_rows:]
        else:
            hidden[:, start:end] = rows
    cache = outputs.cache if call.returns_cache else None
    outputs = type(outputs)(last_hidden_state=hidden, cache=cache)
    return outputs if call.option("return_dict") else outputs.to_tuple()


def _is_plain(cache: Any, layers: int) -> bool:
    if type(cache) is not DynamicCache:
        return cache is None
    return len(cache.layers) == layers and not cache.is_recording_past(0)


def _fits(call: Call) -> bool:
    """Bad input must raise before the first chunk has changed the cache."""
    tokens = call.tokens
    inputs = (call.given[name] for name in _PER_TOKEN if call.given.get(name) is not None)
    if any(each.ndim < 2 or each.shape[1] != tokens.shape[1] for each in inputs):
        return False
    if call.mask is not None and call.mask.shape[1] < call.past + tokens.shape[1]:
        return False
    return tokens.ndim > 2 or bool(0 <= tokens.min() <= tokens.max() < call.config.vocab_size)
