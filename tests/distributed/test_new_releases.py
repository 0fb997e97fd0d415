"""Releases of transformers outside the tested ones."""

import sys
from unittest import mock

import pytest
import torch

import prefillkit.distributed
from prefillkit.distributed import parallelize
from prefillkit.models import versions
from tests.distributed.families import each_family, family, needs_deepseek
from tests.distributed.serving import assert_same, tokens
from tests.distributed.world import mesh


def release(version):
    return mock.patch.object(versions, "_installed", lambda: version)


def on_a_newer_release(name):
    model = family(name).build()
    modeling = sys.modules[type(model).__module__]
    honest = modeling.apply_rotary_pos_emb

    def rotating_backwards(*args, **kwargs):
        return honest(*args[:-1], -args[-1], **kwargs)

    with release("6.0.0"):
        with (
            mock.patch.object(modeling, "apply_rotary_pos_emb", rotating_backwards),
            pytest.raises(RuntimeError, match=r"6\.0\.0 is newer .* does not match .*not close"),
        ):
            parallelize(model, mesh())
        random_state = torch.get_rng_state()
        parallelize(model, mesh())
        assert torch.get_rng_state().equal(random_state)
        if name == "qwen":
            parallelize(family(name).build("Qwen3_5MoeForConditionalGeneration"), mesh())
    assert_same(model(tokens(1, 9)).logits, family(name).stock()(tokens(1, 9)).logits)


@each_family
def test_a_newer_release_is_used_only_if_the_split_layers_match_its_own(world, name):
    world(1).run(on_a_newer_release, name)


@needs_deepseek
def test_a_newer_release_is_used_only_if_its_cache_rolls_back():
    from prefillkit.models.deepseek_v4 import rollback

    model, honest = family("deepseek").stock(), rollback._tail
    with release("6.0.0"):
        prefillkit.distributed.MtpDraft(model)
        with (
            mock.patch.object(rollback, "_tail", lambda *args: honest(*args) * 0),
            pytest.raises(RuntimeError, match="speculative loop does not match"),
        ):
            prefillkit.distributed.MtpDraft(model)


def on_an_older_release():
    with release("5.25.1"):
        with pytest.raises(RuntimeError, match=r"5\.25\.1, expected 5\.26 or later"):
            parallelize(family("deepseek").build(), mesh())
        with pytest.raises(RuntimeError, match=r"expected 5\.26 or later"):
            prefillkit.distributed.MtpDraft  # noqa: B018
        parallelize(family("qwen").build(), mesh())


@needs_deepseek
def test_each_family_has_its_own_oldest_release(world):
    world(1).run(on_an_older_release)
