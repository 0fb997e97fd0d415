"""DeepSeek-V4: stock, patched, and patched with the same experts in FP4."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import prefillkit
from prefillkit.bench.model.race import DEEPSEEK_CHUNK, agreement, prefill
from prefillkit.bench.model.weights import randomize, share_weights

from ..figures import Row
from ..large_experts import fill_experts
from ..models import decoder, deepseek, empty_deepseek, prompt
from .rows import DECODE_TURNS, over_first

#: Stock's best for the narrow model.
_NARROW_CHUNK = 256


def _flash() -> dict[str, Any]:
    """A layer of each ratio. They share their experts."""
    stock = empty_deepseek({"compress_ratios": [4, 128]}, torch.bfloat16)
    floats = stock.model.layers[0].mlp.experts
    for layer in stock.model.layers:
        del layer.mlp.experts
    randomize(stock)
    packed, patched, fp4 = fill_experts(floats), share_weights(stock), share_weights(stock)
    for model, experts in ((stock, floats), (patched, share_weights(floats)), (fp4, packed)):
        for layer in model.model.layers:
            layer.mlp.experts = experts
    return {"Stock": stock, "`patch`": prefillkit.patch(patched), "On FP4": prefillkit.patch(fp4)}


def _prefills(work: str, models: dict[str, Any], tokens: int, chunk: int, rounds: int) -> Row:
    ids = prompt(tokens)
    calls = {name: partial(prefill, model, ids) for name, model in models.items()}
    calls["Stock"] = partial(calls["Stock"], chunk)
    return over_first(f"{work}, {tokens:,} tokens", calls, rounds)


def rows(rounds: int) -> Iterator[Row]:
    models = _flash()
    logits = (prefill(models[name], prompt(16), kept=16) for name in ("On FP4", "`patch`"))
    if not agreement(*logits).logit_error < 0.02:
        raise RuntimeError("the packed experts compute something else")
    yield _prefills("Flash", models, 2048, DEEPSEEK_CHUNK, rounds)
    calls = {name: decoder(model, prompt(32)) for name, model in models.items()}
    yield over_first("Flash, decode", calls, rounds * DECODE_TURNS)
    models = {"Stock": deepseek(), "`patch`": prefillkit.patch(deepseek())}
    yield _prefills("Narrow", models, 8192, _NARROW_CHUNK, rounds)
