"""Each branch gets the logits and the gradients that it gets alone after the prefix."""

from unittest import mock

import peft
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import prefillkit
from prefillkit import FallbackWarning, forward_branches
from prefillkit.models.prefixes import branches
from prefillkit.models.qwen3_5 import attend
from prefillkit.models.qwen3_5.indexer import counts_tokens
from tests.models.patching.test_packing import DYNAMIC_ROPE, with_images
from tests.models.qwen3_5.tiny import assert_same_gradients, gradients, logits
from tests.models.tiny import (
    FAMILIES,
    assert_close,
    build,
    ids,
    patched,
    seeing,
)

PREFIX = ids(23)
BRANCHES = [ids(length, seed=length) for length in (9, 0, 1, 5)]


@pytest.fixture(autouse=True)
def short_trunk(monkeypatch):
    monkeypatch.setattr(branches, "_TRUNK", 2)


def only(*names):
    return [each for each in FAMILIES if each.values[0] in names]


def alone(model, prefix=PREFIX):
    rows = (torch.cat([prefix, each])[None] for each in BRANCHES)
    return [logits(model, row, use_cache=False)[0, len(prefix) - 1 :] for row in rows]


def skip_unless_joined(model):
    indexers = [each for each in model.modules() if type(each).__name__.endswith("QSAIndexer")]
    if not all(map(counts_tokens, indexers)):
        pytest.skip("this transformers' indexer runs its own code")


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


@pytest.mark.parametrize("family", only("LaraMini", "Qwen4", "Qwen4Moe", "DeepseekV4"))
@torch.no_grad()
def test_texts_and_branches_that_end_anywhere_in_a_block(family):
    changes = {
        "LaraMini": {"head_dim": 24},  # Which the kernel does not take.
        "Qwen4Moe": {"indexer_budget": 16, "indexer_n_heads": 32},
    }.get(family, {})
    model, reference = patched(family, **changes), build(family, **changes)
    own = [ids(length, seed=length) for length in (3, 37, 1, 16)]
    for length in (2, 15, 32, 65):  # The first is shorter than the branches.
        rows = (torch.cat([ids(length), each])[None] for each in own)
        expected = [logits(reference, row, use_cache=False)[0, length:] for row in rows]
        with mock.patch.object(attend, "QUERY_TILE", 20):
            assert_close(forward_branches(model, ids(length), own), expected)


@pytest.mark.parametrize("size", [8, 64])
@torch.no_grad()
def test_torchs_attention_grows_with_the_branches_and_not_with_their_square(size, monkeypatch):
    monkeypatch.setattr(attend, "QUERY_TILE", 16)
    model, scores = patched(head_dim=24), []

    def counted(q, k, *args, **kwargs):
        scores[-1] += q.shape[2] * k.shape[2]
        return scaled_dot_product_attention(q, k, *args, **kwargs)

    monkeypatch.setattr(attend, "scaled_dot_product_attention", counted)
    for count in (4, 16):
        scores.append(0)
        forward_branches(model, PREFIX, list(ids(count, size)))
    assert 0 < scores[1] <= 4 * scores[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_prefix_runs_once_and_its_keys_are_not_copied(family):
    model, counts = patched(family).train(), []
    model.model.embed_tokens.register_forward_hook(lambda _, x, __: counts.append(x[0].numel()))
    skip_unless_joined(model)

    def saved(prefix, count):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            kept = forward_branches(model, ids(prefix), list(ids(count, 2)))
        assert kept[0].requires_grad
        return sum(sizes.values())

    # What more branches keep for the backward pass hardly depends on the text's length.
    short, long = (saved(length, 12) - saved(length, 2) for length in (64, 256))
    assert counts == [88, 68, 280, 260] and long < 1.25 * short


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("family", only("Qwen4", "Qwen4Moe", "DeepseekV4"))
def test_checkpointing_shares_the_prefix(family):
    model = patched(family).train()
    skip_unless_joined(model)
    model.gradient_checkpointing_enable()
    assert_same(model, build(family).train())


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_checkpointing_that_drops_the_cache_runs_the_prefix_for_each_branch():
    model = patched(strict=False, attn_implementation="eager").train()
    model.gradient_checkpointing_enable()
    with pytest.warns(FallbackWarning, match="gradient checkpointing"):
        assert_same(model, build().train())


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
