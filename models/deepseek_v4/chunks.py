"""A long prompt on the CPU, a chunk at a time, so that its activations do not grow with it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..patching.derivatives import needs_gradients
from ..patching.tokenwise import is_blind_to_cuts
from .request import CACHE_NAMES, Request

#: The size of one copy of a chunk's streams on a rank: 1,024 tokens of V4-Flash in fp32. Smaller
#: chunks would leave each expert too few tokens.
_STREAM_BYTES = 64 << 20
_LEAST_COLUMNS = 128
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids")


def chunk_size(decoder: Any, tokens: Tensor, ranks: int = 1) -> int | None:
    """None if the prompt is short, or not on the CPU."""
    config = decoder.config
    column_bytes = len(tokens) * config.hc_mult * config.hidden_size * decoder.dtype.itemsize
    size = max(_STREAM_BYTES // column_bytes, _LEAST_COLUMNS) * ranks
    return size if tokens.shape[1] > size and tokens.is_cpu else None


def can_cut(decoder: Any, request: Request) -> bool:
    """Whether nothing could tell chunks from one call."""
    inputs = [request.given[name] for name in _PER_TOKEN if request.given.get(name) is not None]
    return (
        not decoder.training
        and not request.option("output_hidden_states")
        and not request.option("output_router_logits")
        and _is_plain(request.cache, len(decoder.layers))
        and _fits(request, inputs)
        # Other kinds of rope choose their frequencies by the longest position in a call.
        and {"default", "linear", "yarn"}.issuperset(decoder.rotary_emb.rope_type.values())
        and all(is_blind_to_cuts(module) for module in decoder.modules() if module is not decoder)
        and not needs_gradients(*inputs, *decoder.parameters())
    )


def run_in_chunks(request: Request, size: int, run: Callable[..., Any], kept_rows: int = 0) -> Any:
    """With `kept_rows`, `run` returns only that many last rows, and so does this."""
    given, length, past = request.given, request.tokens.shape[1], _cached_columns(request)
    shared = {name: value for name, value in given.items() if name not in CACHE_NAMES}
    shared["cache"] = (
        DynamicCache(config=request.config) if request.cache is None else request.cache
    )
    shared["return_dict"] = True
    for start in range(0, length, size):
        end = min(start + size, length)
        part = {n: given[n][:, start:end] for n in _PER_TOKEN if given.get(n) is not None}
        if given.get("attention_mask") is not None:
            part["attention_mask"] = given["attention_mask"][:, : past + end]
        outputs = run(shared | part)
        rows = outputs.last_hidden_state
        if not start:
            hidden = rows.new_empty(len(rows), 0 if kept_rows else length, rows.shape[2])
        if kept_rows:
            hidden = torch.cat([hidden, rows], dim=1)[:, -kept_rows:]
        else:
            hidden[:, start:end] = rows
    returns_cache = request.cache is not None or request.option("use_cache")
    cache = outputs.cache if returns_cache else None
    outputs = type(outputs)(last_hidden_state=hidden, cache=cache)
    return outputs if request.option("return_dict") else outputs.to_tuple()


def _is_plain(cache: Any, layers: int) -> bool:
    if type(cache) is not DynamicCache:
        return cache is None
    return len(cache.layers) == layers and not cache.is_recording_past(0)


def _fits(request: Request, inputs: list[Tensor]) -> bool:
    """Bad input must raise before the first chunk has changed the cache."""
    tokens, padding = request.tokens, request.given.get("attention_mask")
    if any(each.ndim < 2 or each.shape[1] != tokens.shape[1] for each in inputs):
        return False
    if padding is not None and padding.shape[1] < _cached_columns(request) + tokens.shape[1]:
        return False
    return tokens.ndim > 2 or bool(0 <= tokens.min() <= tokens.max() < request.config.vocab_size)


def _cached_columns(request: Request) -> int:
    return 0 if request.cache is None else int(request.cache.get_seq_length())
