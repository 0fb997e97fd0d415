"""The draft on several ranks."""

import functools

import pytest
import torch
from safetensors.torch import save_file
from transformers import DynamicCache

import tests.distributed.deepseek  # noqa: F401 (skips this file on an older transformers)
from prefillkit.distributed import MtpDraft, parallelize
from prefillkit.models.deepseek_v4.draft import recorded_streams
from tests.distributed.cases import nightly
from tests.distributed.deepseek import (
    build,
    build_draft,
    cache_state,
    parallel_pair,
    stock,
)
from tests.distributed.serving import assert_same, left_padding, tokens
from tests.distributed.world import mesh
from tests.models.deepseek_v4.packed import checkpoint_of

PROMPTS = [1], [2], [3], [4], [1, 9, 2], [45]


def prefill_and_decode(model, draft, lengths):
    cache, draft_cache = DynamicCache(config=model.config), DynamicCache(config=draft.config)
    mask, results, rows = torch.ones(len(lengths), 0), [], []
    for chunk in (lengths, [11] * len(lengths), [1] * len(lengths)):
        mask = torch.cat([mask, left_padding(chunk)], dim=1)
        ids = tokens(len(chunk), max(chunk) + 1)
        with recorded_streams(model) as streams:
            model(ids[:, :-1], mask, cache=cache)
        output = draft(ids[:, 1:], streams[0], mask, draft_cache)
        results.append((output.logits, output.streams, cache_state(draft_cache, mask)))
        rows.append(streams[0].shape[1])
    return results, rows


def split_prefills(options):
    return [prefill_and_decode(*parallel_pair(**options), lengths) for lengths in PROMPTS]


@functools.cache
def expected():
    draft = build_draft(stock())
    return [prefill_and_decode(stock(), draft, lengths)[0] for lengths in PROMPTS]


@pytest.mark.parametrize(
    "options",
    [nightly({}), {"split": "zigzag"}, nightly({"exchange": "hidden"}), nightly({"cp": 2})],
    ids=str,
)
def test_cp_prefill_equals_one_process(world, options):
    for prefills in world(4).run(split_prefills, options):
        results, rows = zip(*prefills, strict=True)
        assert_same(results, expected())
        assert rows[-1][0] <= 23


def draft_before_and_after_parallelize(folder):
    model, inputs = build(), (tokens(1, 9), torch.ones(1, 9, 4, 48).cumsum(1).sin())
    early = MtpDraft.from_pretrained(folder, model)
    wanted = early(*inputs).logits
    late = MtpDraft.from_pretrained(folder, parallelize(model, mesh(cp=2)))
    for draft in (late, early):
        assert_same(draft(*inputs).logits, wanted)
        assert draft.layers[0].mlp.experts.down_proj.shape == (4, 48, 16)


def test_follows_the_models_mesh(world, tmp_path):
    save_file(checkpoint_of(build_draft(stock())), tmp_path / "model.safetensors")
    world(4).run(draft_before_and_after_parallelize, tmp_path)
