"""The fused gated delta layer against transformers' own."""

import copy

import pytest
import torch
import transformers

from prefillkit import FallbackWarning
from prefillkit.models.patching.arguments import INERT, unknown_arguments
from tests.models.qwen3_5.tiny import (
    CLOSE,
    FAMILIES,
    LAYOUTS,
    TRUE_SIZES,
    build,
    ids,
    kernel_calls,
    logits,
    pair,
    rolls_back,
)
from tests.models.qwen3_5.tiny import no_grad as no_grad


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("pieces", [[1, 1, 2, 40, 1, 17], [70, 2, 1]])
def test_logits_and_caches_equal_stock(family, pieces):
    results = []
    for model in pair(family):
        cache = transformers.DynamicCache(config=model.config)
        outputs = [logits(model, x, cache) for x in ids(2, sum(pieces)).split(pieces, 1)]
        layer = cache.layers[2]
        results.append((outputs, layer.conv_states, layer.recurrent_states, cache.get_seq_length()))
    torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"use_cache": False}, {"cache_implementation": "static"}],
    ids=str,
)
def test_generation_from_a_left_padded_batch_is_identical(family, options):
    mask = torch.arange(30) >= torch.tensor([[0], [13], [28]])
    inputs = {"input_ids": ids(3, 30) * mask, "attention_mask": mask.long()}
    stock, patched = (m.generate(**inputs, max_new_tokens=10, **options) for m in pair(family))
    assert torch.equal(stock, patched)


@rolls_back
@pytest.mark.parametrize("family", LAYOUTS)
def test_assisted_decoding_rolls_back(family, monkeypatch):
    stock, patched = pair(family)
    assistant = copy.deepcopy(patched)
    assistant.lm_head.weight += 0.03 * torch.randn_like(assistant.lm_head.weight)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    removed, crop = [], transformers.DynamicCache.crop
    monkeypatch.setattr(
        transformers.DynamicCache, "crop", lambda c, n: (removed.append(int(n)), crop(c, n))
    )
    tokens = patched.generate(ids(1, 20), assistant_model=assistant, max_new_tokens=30)
    assert torch.equal(tokens, stock.generate(ids(1, 20), max_new_tokens=30))
    assert len({n for n in removed if n < 0}) > 1


@rolls_back
@pytest.mark.parametrize(
    ("prompt", "drafts", "rejected"), [(2, 3, 3), (20, 5, 3), (20, 3, 1), (9, 1, 1)]
)
def test_crop_returns_to_the_accepted_token(prompt, drafts, rejected):
    stock, patched = pair()
    cache, tokens = transformers.DynamicCache(config=patched.config), ids(2, prompt + drafts)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    for x in tokens.split([prompt, drafts], 1):
        patched(x, cache=cache)
    cache.crop(-rejected)
    expected = stock(torch.cat([tokens[:, :-rejected], tokens[:, :2]], 1)).logits[:, -2:]
    torch.testing.assert_close(patched(tokens[:, :2], cache=cache).logits, expected, **CLOSE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_logits_are_as_near_to_fp32_as_stocks(dtype):
    true_heads = {
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "initializer_range": 0.05,
    }
    models = [model.to(dtype) for model in pair(**true_heads)]
    exact = copy.deepcopy(models[0]).float()(ids(2, 200)).logits
    stock, patched = ((model(ids(2, 200)).logits - exact).norm() for model in models)
    assert patched <= stock


def test_the_true_dimensions():
    stock, patched = pair(**TRUE_SIZES)
    torch.testing.assert_close(patched(ids(1, 100)).logits, stock(ids(1, 100)).logits, **CLOSE)
    models = [model.bfloat16() for model in (stock, patched)]
    exact = copy.deepcopy(stock).float()(ids(1, 100)).logits
    stock, patched = ((model(ids(1, 100)).logits - exact).norm() for model in models)
    assert patched <= stock


def test_decode_updates_the_caches_in_place_and_compiles():
    stock, patched = pair()
    caches = [
        transformers.StaticCache(model.config, max_cache_len=16) for model in (stock, patched)
    ]
    for model, cache in zip((stock, patched), caches, strict=True):
        logits(model, ids(2, 5), cache)
    layer = caches[1].layers[0]
    buffers = layer.conv_states[0], layer.recurrent_states[0]
    step = torch.compile(patched, fullgraph=True, backend="aot_eager")
    for token in ids(2, 2).split(1, 1):
        torch.testing.assert_close(
            logits(step, token, caches[1]), logits(stock, token, caches[0]), **CLOSE
        )
    assert buffers[0] is layer.conv_states[0] and buffers[1] is layer.recurrent_states[0]


def test_forward_mode_derivatives_take_the_stock_path():
    inputs, direction = torch.randn(2, 1, 20, 64)

    def tangent(model):
        model.requires_grad_(False).set_attn_implementation("eager")
        return torch.func.jvp(
            lambda x: model(inputs_embeds=x, use_cache=False).logits, (inputs,), (direction,)
        )[1]

    stock, patched = map(tangent, pair())
    assert stock.any() and torch.equal(patched, stock)


def test_a_hook_can_train_inside_a_frozen_layer():
    gradients = []
    for model in pair():
        steering = torch.ones((), requires_grad=True)
        mixer = model.requires_grad_(False).model.layers[0].linear_attn
        mixer.in_proj_qkv.register_forward_hook(lambda _, __, output, s=steering: output * s)
        with torch.enable_grad():
            model(ids(1, 20), labels=ids(1, 20)).loss.backward()
        gradients.append(steering.grad)
    torch.testing.assert_close(*gradients, **CLOSE)


def test_float64_takes_the_stock_path():
    assert torch.equal(*(model.double()(ids(1, 9)).logits for model in pair()))


def test_inductor_compiles_a_prefill():
    stock, patched = (model.model.layers[0].linear_attn for model in pair())
    hidden = torch.randn(1, 20, 64)
    torch.testing.assert_close(
        torch.compile(patched, fullgraph=True)(hidden), stock(hidden), **CLOSE
    )


def test_the_stock_path_compiles_too():
    stock, patched = (model.model.layers[0].linear_attn for model in pair())
    hidden = torch.randn(1, 5, 64)
    expected, output = (
        torch.compile(layer.double(), fullgraph=True, backend="eager")(hidden.double())
        for layer in (stock, patched)
    )
    assert torch.equal(output, expected)


@pytest.mark.filterwarnings("error:prefillkit")
@pytest.mark.parametrize("family", FAMILIES)
def test_every_step_of_generate_is_fused(family):
    stock, patched = pair(family)
    mask = (torch.arange(20) >= torch.tensor([[0], [7]])).long()
    options = {"attention_mask": mask, "min_new_tokens": 3, "max_new_tokens": 3}
    options |= {
        "return_dict_in_generate": True,
        "output_logits": True,
        "output_hidden_states": True,
    }
    results = [stock.generate(ids(2, 20), **options).logits]
    assert (
        kernel_calls(lambda: results.append(patched.generate(ids(2, 20), **options).logits)) == 12
    )
    torch.testing.assert_close(*results, **CLOSE)


def test_a_cache_that_records_without_states_to_keep():
    results = []
    for model in pair():
        cache = transformers.DynamicCache(config=model.config)
        cache.activate_past_recording()
        results.append([logits(model, x, cache) for x in ids(2, 12).split([2, 9, 1], 1)])
    torch.testing.assert_close(*results, **CLOSE)


def test_every_keyword_that_transformers_declares_is_listed():
    declared = dict.fromkeys(transformers.utils.TransformersKwargs.__annotations__, 1)
    assert not unknown_arguments(declared)


@pytest.mark.parametrize("name", INERT)
def test_the_stock_layer_ignores_what_is_listed_as_inert(name):
    layer, hidden = build().model.layers[0].linear_attn, torch.randn(1, 5, 64)
    assert torch.equal(layer(hidden, **{name: object()}), layer(hidden))


def test_an_unknown_argument_goes_to_the_stock_layer():
    stock, patched = (model.model.layers[0].linear_attn for model in pair())
    hidden, results = torch.randn(1, 9, 64), []
    with pytest.warns(FallbackWarning, match="unknown argument chunk_size"):
        assert kernel_calls(lambda: results.append(patched(hidden, chunk_size=4))) == 0
    torch.testing.assert_close(results[0], stock(hidden, chunk_size=4))
    assert kernel_calls(lambda: patched(hidden, chunk_size=None)) == 2
    with pytest.raises(TypeError, match="multiple values"):
        patched(hidden, hidden_states=hidden)


def test_a_cache_that_stores_states_its_own_way_is_not_bypassed():
    class Forgetful(transformers.DynamicCache):
        def update_recurrent_state(self, state, *args, **kwargs):
            return super().update_recurrent_state(state / 2, *args, **kwargs)

    results = []
    for model in pair():
        cache = Forgetful(config=model.config)
        results.append([logits(model, x, cache) for x in ids(1, 8).split([6, 1, 1], 1)])
    torch.testing.assert_close(*results, **CLOSE)
