"""One prompt through a model as it is, patched and in int8, in turns."""

from collections.abc import Iterator, Mapping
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

from ..timing import take_turns
from .source import blaming
from .weights import share_weights

STOCK = "stock"
#: Agreement is over the prompt's last tokens, since logits for them all would fill the memory.
COMPARED_TOKENS = 128
#: Stock DeepSeek-V4 scores every pair of a call's tokens. It is fastest with about this many.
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
    if stock_chunk(stock):
        notes.append(f"Stock takes the prompt in chunks of {DEEPSEEK_CHUNK}, which suits it best.")
    if stock.dtype != torch.float32 and any(
        class_name(m).endswith("Experts") for m in stock.modules()
    ):
        notes.append(
            "In 16 bits, rounding alone sends some tokens to other experts, in stock too, and "
            "their logits then differ widely. --dtype float32 shows the kernels' own error."
        )
    return models, notes


def stock_chunk(model: Any) -> int | None:
    return DEEPSEEK_CHUNK if deepseek_v4.is_decoder(model.base_model) else None


@torch.no_grad()
def prefill(model: Any, ids: Tensor, chunk: int | None = None, kept: int = 1) -> Tensor:
    """The logits of the last `kept` tokens."""
    cache = {CACHE_KEYWORD: DynamicCache(config=model.config)} if chunk else {}
    logits: list[Tensor] = []
    for part in torch.split(ids, chunk or ids.shape[1], dim=1):
        output = model(part, logits_to_keep=kept, use_cache=True, **cache)
        logits = [torch.cat([*logits, output.logits[0]])[-kept:]]
    return logits[0]


def race(models: Mapping[str, Any], ids: Tensor, rounds: int) -> Iterator[Result]:
    tokens, calls, logits = ids.shape[1], {}, {}
    for name, model in models.items():
        calls[name] = partial(prefill, model, ids, stock_chunk(model) if name == STOCK else None)
        # This also warms it up.
        with blaming(f"the {name} model fails on {tokens} tokens"):
            logits[name] = calls[name](kept=min(tokens, COMPARED_TOKENS)).cpu()
        if not logits[name].isfinite().all():
            raise ValueError(f"the {name} model's logits are not finite in {model.dtype}")
    with blaming(f"a model fails on {tokens} tokens"):
        timings = take_turns(calls, rounds, ids.device)
    for name in models:
        agrees = None if name == STOCK else agreement(logits[name], logits[STOCK])
        yield Result(tokens, name, timings.median(name), timings.ratio(STOCK, to=name), agrees)
