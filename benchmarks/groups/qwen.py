"""A patched Qwen3.5's other uses: batches and decode, shared prefixes, and training."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import prefillkit
from prefillkit.bench.model.weights import share_weights
from prefillkit.models.caches import CACHE_KEYWORD

from ..figures import Row
from ..models import VOCABULARY, decoder, deepseek, forward, prompt, qwen, train, with_lora
from .rows import DECODE_TURNS, beside, over_first, warm_turns


def _pair(stock: Any) -> dict[str, Any]:
    return {"Stock": stock, "`patch`": prefillkit.patch(share_weights(stock), strict=True)}


def _each(models: dict[str, Any], step: Any, ids: Tensor, **options: Any) -> dict[str, Any]:
    return {name: partial(step, model, ids, **options) for name, model in models.items()}


def batches(rounds: int) -> Iterator[Row]:
    models = _pair(qwen())
    mask = torch.arange(1024) >= torch.tensor([0, 200, 400, 600])[:, None]
    calls = _each(models, forward, prompt(1024, 4), attention_mask=mask)
    yield over_first("4 padded rows of 1,024", calls, rounds)
    # Stock cannot keep packed sequences apart, so it gets them as rows.
    rows, positions = prompt(64, 32), torch.arange(64).repeat(32)[None]
    calls = _each(models, forward, rows.view(1, -1), position_ids=positions, use_cache=False)
    calls["Stock"] = partial(forward, models["Stock"], rows, use_cache=False)
    yield over_first("32 packed sequences of 64", calls, rounds)
    for tokens in (32, 8192):
        calls = {name: decoder(model, prompt(tokens)) for name, model in models.items()}
        yield over_first(f"Decode after {tokens:,} tokens", calls, rounds * DECODE_TURNS)


def training(rounds: int) -> Iterator[Row]:
    for work, model, tokens in (
        ("LoRA", with_lora(qwen()), 2048),
        ("All weights", qwen(), 2048),
        ("Narrow DeepSeek-V4", deepseek(), 128),
        ("Narrow DeepSeek-V4", deepseek(), 2048),
    ):
        calls = _each(_pair(model), train, prompt(tokens))
        yield over_first(f"{work}, {tokens:,} tokens", calls, rounds)


def prefixes(rounds: int) -> Iterator[Row]:
    model = prefillkit.patch(qwen())
    text, branches, document = prompt(2048)[0], prompt(32, 8), prompt(16384)
    rows = torch.cat([text.expand(len(branches), -1), branches], 1)
    store, edits = prefillkit.PrefixCache(model), count()

    def as_branches() -> Tensor:
        return torch.stack(prefillkit.forward_branches(model, text, branches, include_last=True))

    def as_rows() -> Any:
        return model(rows, logits_to_keep=1 + branches.shape[1], use_cache=False).logits

    def learn(logits: Any) -> None:
        model.zero_grad()
        cross_entropy(logits()[:, :-1].flatten(0, 1).float(), branches.flatten()).backward()  # type: ignore[no-untyped-call]

    def edit() -> None:
        # Each starts a little sooner, so that it cannot resume from where the last one did.
        edited = document.clone()
        edited[0, -295 - next(edits) :].random_(VOCABULARY)
        forward(model, edited[:, -1:], **{CACHE_KEYWORD: store.prefill(edited)})

    timings = warm_turns({"ours": edit, "No cache": partial(forward, model, document)}, rounds)
    yield beside("Editing the last 300 tokens of 16,384", "No cache", timings)
    calls: dict[str, Any] = {"ours": as_branches}
    calls["The text alone"] = partial(forward, model, text[None])
    with torch.no_grad():
        timings = warm_turns(calls, 3 * rounds)
    yield beside("A text of 2,048 with 8 branches of 32", "The text alone", timings)
    model.train()
    calls = {"ours": partial(learn, as_branches), "8 rows": partial(learn, as_rows)}
    yield beside("Training on those branches", "8 rows", warm_turns(calls, rounds))
