"""Qwen3.5's relatives, bare decoders, and more TP ranks than KV heads."""

import pytest
import torch
import transformers

from prefillkit import patch
from prefillkit.distributed import from_pretrained, parallelize
from tests.distributed.cases import nightly
from tests.distributed.families import each_family, family
from tests.distributed.serving import REQUESTS, assert_same, only_split, serve, tokens
from tests.distributed.test_qwen3_5 import build, logits_of
from tests.distributed.test_training import assert_same_steps, packed
from tests.distributed.world import mesh
from tests.models.qwen3_5 import tiny

WINDOW = {"layer_types": ["linear_attention", "sliding_attention", "full_attention"]}
SETTINGS = {"LaraMini": WINDOW | {"sliding_window": 6}}


def served(model, name):
    return logits_of(serve(model, REQUESTS[name], lambda *_: None))


def relative(name):
    def small():
        return tiny.build(name, **SETTINGS.get(name, {}))

    if name.startswith("Qwen4"):
        with pytest.raises(TypeError, match="does not support context parallelism, as its indexer"):
            parallelize(small(), mesh())
        return
    for cp in (2, 1):
        if name == "OlmoHybrid" and cp == 1:
            with pytest.raises(ValueError, match="TP cannot shard OlmoHybrid"):
                parallelize(small(), mesh(cp=cp))
        else:
            model = parallelize(small(), mesh(cp=cp), split="zigzag")
            assert_same(served(model, "chunks"), served(small(), "chunks"))
    model = parallelize(small().train(), mesh(), train=True)
    assert_same_steps(model, patch(small().train()), [packed(31, 4, 5)])


@pytest.mark.parametrize("name", [f for f in tiny.FAMILIES if "3_5" not in f.values[0]])
def test_each_family_that_patch_takes_is_split_or_says_why_not(world, name):
    world(2).run(relative, name)


def bare(name):
    ids, expected = tokens(2, 19), family(name).stock().model
    for cp in (2, 1):
        with only_split():
            outputs = parallelize(family(name).build().model, mesh(cp=cp))(ids)
        assert_same(outputs.last_hidden_state, expected(ids).last_hidden_state)
    whole = parallelize(family(name).build(), mesh())
    with pytest.raises(ValueError, match="already parallelized"):
        parallelize(whole.model, mesh())


@each_family
def test_the_bare_decoder(world, name):
    world(2).run(bare, name)


def altered_for_embeddings():
    def sees_ahead(decoder):
        decoder.layers[1].self_attn.is_causal = False

    def repeats_a_layer(decoder):
        decoder.layers[2] = decoder.layers[0]

    for cause, alter in {"is_causal=False": sees_ahead, "its place": repeats_a_layer}.items():
        model, stock, ids = parallelize(build().model, mesh()), build().model, tokens(1, 19)
        alter(model), alter(stock)
        with pytest.warns(UserWarning, match=f"{cause} is not split"):
            assert_same(model(ids, use_cache=False)[0], stock(ids, use_cache=False)[0])


def test_a_decoder_that_sees_ahead_or_repeats_a_layer_runs_whole(world):
    world(2).run(altered_for_embeddings)


def bare_multimodal():
    ids, kind = tokens(1, 19, vocabulary=90), "Qwen3_5ForConditionalGeneration"
    model = parallelize(build(kind).model, mesh())
    assert type(model) is transformers.Qwen3_5Model
    with only_split():
        assert_same(model(ids).last_hidden_state, build(kind).model(ids).last_hidden_state)


def test_the_bare_multimodal_model(world):
    world(2).run(bare_multimodal)


HEADS = {"num_attention_heads": 8, "linear_num_key_heads": 4, "attention_bias": True}


def with_biases(kv_heads):
    model = build("Qwen3_5MoeForCausalLM", num_key_value_heads=kv_heads, **HEADS)
    for name, weight in model.named_parameters():
        weight.add_(torch.randn_like(weight) if name.endswith("proj.bias") else 0)
    return model


def shared_heads(folder, kv_heads):
    expected = served(with_biases(kv_heads), "static cache")
    for model in (
        parallelize(with_biases(kv_heads), mesh(cp=1)),
        from_pretrained(folder, mesh(cp=1)),
    ):
        assert model.model.layers[1].self_attn.k_proj.weight.shape == (32, 48)
        assert_same(served(model, "static cache"), expected)


@pytest.mark.parametrize("kv_heads", [1, nightly(2)])
def test_two_tp_ranks_share_each_kv_head(world, tmp_path, kv_heads):
    with_biases(kv_heads).save_pretrained(tmp_path)
    world(2 * kv_heads).run(shared_heads, tmp_path, kv_heads)
