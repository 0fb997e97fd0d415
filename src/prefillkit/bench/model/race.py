"""One prompt through a model as it is, patched and in int8, in turns."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

import prefillkit
from prefillkit.models import deepseek_v4
from prefillkit.models.caches import CACHE_KEYWORD
from prefillkit.models.patching.classes import class_name

from ..timing import seconds_per_call, take_turns
from .source import blaming
from .weights import share_weights

STOCK = "stock"
#: Agreement is over the prompt's last tokens, since logits for them all would fill the memory.
COMPARED_TOKENS = 128
#: Stock DeepSeek-V4 scores every pair of a call's tokens. A CPU is fastest with about this many.
DEEPSEEK_CHUNK = 512


@dataclass(frozen=True)
class Agreement:
    #: The norm of the logits' difference over that of the reference's, both less their means.
    logit_error: float
    #: The mean KL divergence of the next token's distribution, in nats.
    kl: float
    same_top_token: float


@dataclass(frozen=True)
class Result:
    tokens: int
    engine: str
    seconds: float
    speedup: float
    agreement: Agreement | None
    #: The tokens in each call, if the prompt was cut for it.
    chunk: int | None


def agreement(logits: Tensor, reference: Tensor) -> Agreement:
    """Both are [tokens, vocabulary]."""
    ours, theirs = (each.double().log_softmax(-1) for each in (logits, reference))
    error = (ours - theirs).var(-1).sum() / theirs.var(-1).sum()
    kl = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")
    same = (ours.argmax(-1) == theirs.argmax(-1)).double().mean()
    return Agreement(float(error.sqrt()), float(kl), float(same))


def contenders(stock: Any) -> tuple[dict[str, Any], list[str]]:
    """The models by name, and why any is absent."""
    models, notes = {STOCK: stock}, []
    try:
        models["patched"] = prefillkit.patch(share_weights(stock))
    except (ValueError, RuntimeError) as error:
        notes.append(f"Not patched: {error}.")
    try:
        twin = share_weights(stock)
        models["int8"] = prefillkit.quantize(
            prefillkit.patch(twin) if "patched" in models else twin
        )
    except ValueError as error:
        notes.append(f"Not in int8: {error}.")
    if len(models) == 1:
        raise ValueError(" ".join(["there is nothing to compare.", *notes]))
    if stock.dtype != torch.float32 and any(
        class_name(m).endswith("Experts") for m in stock.modules()
    ):
        notes.append(
            "In 16 bits, rounding alone sends some tokens to other experts, in stock too, and "
            "their logits then differ widely. --dtype float32 shows the kernels' own error."
        )
    return models, notes


@torch.no_grad()
def prefill(model: Any, ids: Tensor, chunk: int | None = None, kept: int = 1) -> Tensor:
    """The logits of the last `kept` tokens."""
    cache = {CACHE_KEYWORD: DynamicCache(config=model.config)} if chunk else {}
    logits: list[Tensor] = []
    for part in torch.split(ids, chunk or ids.shape[1], dim=1):
        output = model(part, logits_to_keep=kept, use_cache=True, **cache)
        logits = [torch.cat([*logits, output.logits[0]])[-kept:]]
    return logits[0]


def fastest_chunk(model: Any, ids: Tensor) -> int:
    """It grows until it holds the prompt, or until the device's memory runs out."""
    seconds: dict[int, float] = {}
    chunk = DEEPSEEK_CHUNK
    with suppress(torch.OutOfMemoryError):
        while max(seconds, default=0) < ids.shape[1]:
            call = partial(prefill, model, ids, chunk)
            seconds[chunk] = min(seconds_per_call(call, 1, ids.device) for _ in range(2))
            chunk *= 2
    return min(seconds, key=seconds.__getitem__, default=DEEPSEEK_CHUNK)


def race(models: Mapping[str, Any], ids: Tensor, rounds: int) -> Iterator[Result]:
    tokens, calls, logits = ids.shape[1], {}, {}
    chunks: dict[str, int] = {}
    if deepseek_v4.is_decoder(models[STOCK].base_model):
        with blaming(f"the stock model fails on {tokens} tokens"):
            chunks[STOCK] = DEEPSEEK_CHUNK if ids.is_cpu else fastest_chunk(models[STOCK], ids)
    for name, model in models.items():
        calls[name] = partial(prefill, model, ids, chunks.get(name))
        # This also warms it up.
        with blaming(f"the {name} model fails on {tokens} tokens"):
            logits[name] = calls[name](kept=min(tokens, COMPARED_TOKENS)).cpu()
        if not logits[name].isfinite().all():
            raise ValueError(f"the {name} model's logits are not finite in {model.dtype}")
    with blaming(f"a model fails on {tokens} tokens"):
        timings = take_turns(calls, rounds, ids.device)
    for name in models:
        agrees = None if name == STOCK else agreement(logits[name], logits[STOCK])
        speed = timings.median(name), timings.ratio(STOCK, to=name)
        yield Result(tokens, name, *speed, agrees, chunks.get(name))
