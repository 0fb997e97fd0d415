"""Each branch gets the logits and the gradients that it gets alone after the prefix."""

import peft
import pytest
import torch

import prefillkit
from prefillkit import FallbackWarning, forward_branches
from prefillkit.models.prefixes import branches
from tests.models.patching.test_packing import DYNAMIC_ROPE, with_images
from tests.models.qwen3_5.tiny import assert_same_gradients, gradients, logits
from tests.models.tiny import (
    FAMILIES,
    assert_close,
    build,
    ids,
    largest_allocation,
    needs_deepseek,
    patched,
    seeing,
)

PREFIX = ids(23)
BRANCHES = [ids(length, seed=length) for length in (9, 0, 1, 5)]


@pytest.fixture(autouse=True)
def short_trunk(monkeypatch):
    monkeypatch.setattr(branches, "_TRUNK", 2)


def alone(model, prefix=PREFIX):
    rows = (torch.cat([prefix, each])[None] for each in BRANCHES)
    return [logits(model, row, use_cache=False)[0, len(prefix) - 1 :] for row in rows]


def assert_same(model, reference, prefix=PREFIX):
    found = forward_branches(model, prefix, BRANCHES, include_last=True), alone(reference, prefix)
    assert_close(*found)
    values = (torch.cat(each).logsumexp(1).sum() for each in found)
    assert_same_gradients(*map(gradients, (model, reference), values))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_training", [False, True])
def test_every_family(family, is_training):
    model, reference = patched(family).train(is_training), build(family).train(is_training)
    assert_same(model, reference)
    with torch.no_grad():
        expected = [each[1:] for each in alone(reference, PREFIX[:1])]
        assert_close(forward_branches(model, PREFIX[:1], BRANCHES), expected)


@pytest.mark.parametrize("changes", [{"head_dim": 24}, {"attn_implementation": "eager"}], ids=str)
def test_without_the_attention_kernel(changes):
    assert_same(patched(**changes), build(**changes))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_multimodal_class_after_an_image(attention):
    (model := prefillkit.patch(seeing())).set_attn_implementation(attention)
    model(**with_images(25, 1, (2, 4, 6)))
    assert_same(model, seeing())


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_under_checkpointing(reentrant):
    def tuned(model):
        torch.manual_seed(0)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config).train()

    assert_same(tuned(patched()), tuned(build()))


def test_the_prefix_runs_once_and_its_keys_are_not_copied():
    model, counts = patched().train(), []
    model.model.embed_tokens.register_forward_hook(lambda _, x, __: counts.append(x[0].numel()))
    prefix, many = ids(600), list(ids(50, 2))
    largest = largest_allocation(lambda: forward_branches(model, prefix, many))
    assert counts == [700] and largest < 50 * 600 * 32 * 4 / 2


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@needs_deepseek
def test_checkpointing_that_drops_the_cache_runs_the_prefix_for_each_branch():
    model = patched("DeepseekV4", strict=False).train()
    model.gradient_checkpointing_enable()
    with pytest.warns(FallbackWarning, match="gradient checkpointing"):
        assert_same(model, build("DeepseekV4").train())


@torch.no_grad()
def test_what_looks_at_the_whole_row_runs_the_prefix_for_each_branch():
    def prompted(model):
        torch.manual_seed(0)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
        return peft.get_peft_model(model, config)

    options = {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 16}
    models = patched("OlmoHybrid", strict=False, **options), build("OlmoHybrid", **options)
    with pytest.warns(FallbackWarning, match="depend on the length"):
        assert_close(
            forward_branches(models[0], PREFIX, BRANCHES, include_last=True), alone(models[1])
        )
    with pytest.warns(FallbackWarning, match="an adapter"):
        actual = forward_branches(prompted(patched(strict=False)), PREFIX, BRANCHES[:1])
    expected = prompted(build())(torch.cat([PREFIX, BRANCHES[0]])[None]).logits
    assert_close(actual[0], expected[0, -9:])


def test_no_branches_or_only_empty_ones():
    assert forward_branches(patched(), PREFIX, []) == []
    assert forward_branches(patched(), PREFIX, [torch.tensor([])])[0].shape == (0, 97)


@pytest.mark.parametrize(
    ("model", "prefix", "branch", "error", "message"),
    [
        (build, PREFIX, PREFIX, ValueError, "not patched"),
        (lambda: patched().model, PREFIX, PREFIX, TypeError, "generates text"),
        (patched, PREFIX[None], PREFIX, TypeError, "prefix_ids is not a 1-D"),
        (patched, PREFIX[:0], PREFIX, ValueError, "prefix_ids has no tokens"),
        (patched, PREFIX, [1, 2], TypeError, r"branches\[0\] is not a 1-D"),
        (patched, PREFIX, PREFIX + 97, IndexError, r"branches\[0\] holds"),
    ],
)
def test_bad_input_is_named(model, prefix, branch, error, message):
    with pytest.raises(error, match=message):
        forward_branches(model(), prefix, [branch])
