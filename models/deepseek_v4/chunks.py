"""A long prompt on the CPU, a chunk at a time, so that its activations do not grow with it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..stand_in import forward_attribute, is_hooked, is_stock, needs_gradients
from .request import CACHE_NAMES, Request

#: The size of one copy of a chunk's streams: 1,024 tokens of V4-Flash in fp32. Smaller chunks would
#: leave each expert too few tokens.
_STREAM_BYTES = 64 << 20
_LEAST_COLUMNS = 128
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids")


def chunk_size(decoder: Any, request: Request) -> int | None:
    """None if the prompt is short, or if anything could tell that it was cut."""
    config, given, tokens, cache = request.config, request.given, request.tokens, request.cache
    column_bytes = len(tokens) * config.hc_mult * config.hidden_size * decoder.dtype.itemsize
    size = max(_STREAM_BYTES // column_bytes, _LEAST_COLUMNS)
    if tokens.shape[1] <= size or not tokens.is_cpu or decoder.training:
        return None
    if any(request.option(f"output_{n}") for n in ("hidden_states", "router_logits")):
        return None
    inputs = [given[name] for name in _PER_TOKEN if given.get(name) is not None]
    if any(t.ndim < 2 or t.shape[1] != tokens.shape[1] for t in inputs):
        return None
    # The stock code then raises before it has changed the cache.
    if tokens.ndim == 2 and not 0 <= tokens.min() <= tokens.max() < config.vocab_size:
        return None
    if cache is not None and (type(cache) is not DynamicCache or cache.is_recording_past(0)):
        return None
    # Other kinds of rope choose their frequencies by the longest position in a call.
    if not {"default", "linear", "yarn"}.issuperset(decoder.rotary_emb.rope_type.values()):
        return None
    inner = [module for module in decoder.modules() if module is not decoder]
    if any(is_hooked(m) or forward_attribute(m) != "forward" or _is_foreign(m) for m in inner):
        return None
    return None if needs_gradients(*inputs, *decoder.parameters()) else size


def run_in_chunks(request: Request, size: int, run: Callable[..., Any]) -> Any:
    given, cache, length = request.given, request.cache, request.tokens.shape[1]
    padding = given.get("attention_mask")
    returns_cache = cache is not None or request.option("use_cache")
    shared = {name: value for name, value in given.items() if name not in CACHE_NAMES}
    shared["cache"] = DynamicCache(config=request.config) if cache is None else cache
    shared["return_dict"] = True
    hidden: Tensor | None = None
    for start in range(0, length, size):
        end = min(start + size, length)
        part = {n: given[n][:, start:end] for n in _PER_TOKEN if given.get(n) is not None}
        if padding is not None:
            part["attention_mask"] = padding[:, : padding.shape[1] - length + end]
        outputs = run(shared | part)
        rows = outputs.last_hidden_state
        hidden = rows.new_empty(len(rows), length, rows.shape[2]) if hidden is None else hidden
        hidden[:, start:end] = rows
    outputs = type(outputs)(
        last_hidden_state=hidden, cache=outputs.cache if returns_cache else None
    )
    return outputs if request.option("return_dict") else outputs.to_tuple()


def _is_foreign(module: torch.nn.Module) -> bool:
    """Another class, such as an adapter or a packed Linear, is taken to treat each token alone."""
    return "forward" in vars(module) and not is_stock(module)
