"""Prompts, and a prefill followed by decode, for any model."""

import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from transformers import DynamicCache, StaticCache

from prefillkit.models.caches import CACHE_KEYWORD


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@contextmanager
def only_split():
    """A prefill that every rank runs whole is an error here."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* is not split")
        yield


def tokens(batch, length, seed=0, vocabulary=96):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(vocabulary, (batch, length), generator=generator)


def left_padding(lengths):
    return (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()


@dataclass(frozen=True)
class Request:
    """Each chunk gives every sequence's number of tokens in one forward, left-padded."""

    chunks: tuple[tuple[int, ...], ...]
    static: bool = False
    seed: int = 0
    decode_steps: int = 2


REQUESTS = {
    "long": Request(((145,),), decode_steps=20),
    "aligned": Request(((64, 64),)),
    "one token": Request(((1,),)),
    "cached prefix": Request(((80,), (20,))),
    "prefix leaves fewer tokens than ranks": Request(((31,), (2,), (1,), (5,))),
    "chunks": Request(((3,), (17,), (33,), (7,))),
    "ragged": Request(((1, 9, 2),)),
    "padded prefix": Request(((37, 5, 0), (41, 41, 6), (19, 19, 19)), decode_steps=20),
    "static cache": Request(((3, 0), (40, 11), (13, 13)), static=True),
}


@torch.no_grad()
def serve(model, request, cache_state):
    """The logits of every chunk and decode step, and the cache after each chunk."""
    batch = len(request.chunks[0])
    cache = DynamicCache(config=model.config)
    if request.static:
        cache = StaticCache(config=model.config, max_cache_len=100)
    results, mask = {}, torch.ones(batch, 0, dtype=torch.long)
    for step, lengths in enumerate(request.chunks + ((1,) * batch,) * request.decode_steps):
        mask = torch.cat([mask, left_padding(lengths)], dim=1)
        ids = tokens(batch, max(lengths), seed=100 * request.seed + step)
        with only_split():
            output = model(ids, None if mask.all() else mask, **{CACHE_KEYWORD: cache})
        results[f"logits {step}"] = output.logits
        if step < len(request.chunks):
            results[f"cache {step}"] = cache_state(cache, mask)
    return results
