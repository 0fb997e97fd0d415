"""A parallelized Qwen3.5 against one stock process."""

import functools
from unittest import mock

import pytest
import torch
import transformers

from prefillkit import patch
from prefillkit.distributed import parallelize
from prefillkit.distributed.split_rule import SplitRule
from prefillkit.distributed.splitting.qwen3_5 import relay
from prefillkit.models.versions import series
from tests.distributed.cases import combinations, nightly
from tests.distributed.serving import REQUESTS, assert_same, left_padding, only_split, serve, tokens
from tests.distributed.world import mesh
from tests.models.patching.test_padding import in_calls, without_padding

TEXT = {
    "vocab_size": 96,
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "initializer_range": 0.15,
}
DENSE = {**TEXT, "intermediate_size": 64}
MOE = {
    **TEXT,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 32,
}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 48,
    "num_position_embeddings": 16,
}
IMAGE_TOKEN = 95


def build(kind="Qwen3_5ForCausalLM", dtype=torch.float32, **overrides):
    torch.manual_seed(0)
    cls, settings = getattr(transformers, kind), {**(MOE if "Moe" in kind else DENSE), **overrides}
    if "Conditional" in kind:
        settings = {"text_config": settings, "vision_config": VISION, "image_token_id": IMAGE_TOKEN}
    model = cls(cls.config_class(**settings)).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # Slow decay, so that the carried state matters.
            parameter.copy_(torch.tensor([-7.0, -5.0, -3.0, 0.0]))
        elif name.endswith(("dt_bias", "norm.weight")):
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.to(dtype)


stock = functools.cache(build)


@functools.cache
def parallel(cp=None, split="contiguous", **options):
    return parallelize(build(**options), mesh(cp=cp), split=split)


def cache_state(cache, mask):
    linear = [cache.layers[0], cache.layers[2]]
    state = [(layer.conv_states[0].clone(), layer.recurrent_states[0].clone()) for layer in linear]
    state.append((cache.layers[1].keys.clone(), cache.layers[1].values.clone()))
    # Before transformers 5.25, a linear layer does not count its tokens.
    counting = [layer for layer in cache.layers if hasattr(layer, "get_seq_length")]
    return state, [int(layer.get_seq_length()) for layer in counting]


@functools.cache
def expected(name):
    return serve(stock(), REQUESTS[name], cache_state)


def served(name, split):
    return serve(parallel(split=split), REQUESTS[name], cache_state)


@combinations(
    cp=[2, 4],
    split=["contiguous", "zigzag"],
    name=REQUESTS,
    quick=[
        (2, "zigzag", "long"),
        (2, "contiguous", "aligned"),
        (4, "contiguous", "one token"),
        (2, "contiguous", "cached prefix"),
        (4, "zigzag", "prefix leaves fewer tokens than ranks"),
        (2, "zigzag", "chunks"),
        (4, "contiguous", "ragged"),
        (2, "zigzag", "padded prefix"),
        (2, "contiguous", "static cache"),
    ],
)
def test_logits_caches_and_decode(world, cp, split, name):
    for result in world(cp).run(served, name, split):
        assert_same(result, expected(name))


def relayed(name, cp):
    """Also how many summaries were made. With four ranks, there is TP too."""
    with (
        mock.patch.object(relay, "_LEAST_TOKENS", 1),
        mock.patch.object(
            SplitRule, "advance", autospec=True, side_effect=SplitRule.advance
        ) as spy,
    ):
        if name == "gaps":
            return with_gaps("contiguous", True), spy.call_count
        return serve(parallel(cp), REQUESTS[name], cache_state), spy.call_count


@pytest.mark.parametrize(
    "name", ["padded prefix", "static cache", "gaps", nightly("long"), nightly("chunks")]
)
def test_the_second_of_two_ranks_goes_on_from_the_firsts_states(world, name):
    for result, summaries in world(2).run(relayed, name, 2):
        assert not summaries
        assert_same(result, None if name == "gaps" else expected(name))


def test_a_relay_with_tp(world):
    for result, summaries in world(4).run(relayed, "cached prefix", 2):
        assert not summaries
        assert_same(logits_of(result), logits_of(expected("cached prefix")))


def in_chunks(cp):
    model, ids, mask = parallel(cp, "zigzag"), tokens(2, 75), left_padding([75, 40])
    family = type(model._parallelism.family)
    size = 32 + 8 * torch.distributed.get_rank()  # As on different chips.
    with (
        only_split(),
        mock.patch.object(family, "chunk_size", return_value=size),
        mock.patch.object(family, "mixers", autospec=True, side_effect=family.mixers) as prefills,
    ):
        assert_same(model(ids, mask).logits[mask > 0], stock()(ids, mask).logits[mask > 0])
        assert_same(model(ids, logits_to_keep=13).logits, stock()(ids).logits[:, -13:])
    assert prefills.call_count == 6


def test_a_long_prompt_runs_in_chunks(world):
    world(4).run(in_chunks, 2)


def with_gaps(split, is_patched):
    model = parallelize(patch(build()) if is_patched else build(), mesh(), split=split)
    mask = tokens(3, 47, seed=1) % 3 > 0
    mask[0, 4:28], mask[1, 30:], mask[2, 40] = False, False, False
    ids, calls = tokens(3, 47), [30, 3, 7, 1, 1, 5]
    expected = without_padding(stock(), ids, mask)
    with only_split():
        assert_same(in_calls(model, ids, mask, calls)[mask], expected)
    with pytest.warns(UserWarning, match="is not split"):
        assert_same(model(ids, mask, output_attentions=True).logits[mask], expected)


@pytest.mark.parametrize(
    ("cp", "split", "is_patched"), [(2, "contiguous", True), (4, "zigzag", False)]
)
def test_padding_between_tokens_changes_no_state(world, cp, split, is_patched):
    world(cp).run(with_gaps, split, is_patched)


def compare_generation(kind, cp):
    inputs = {"input_ids": tokens(3, 23, vocabulary=90), "attention_mask": left_padding([23, 1, 9])}
    if "Conditional" in kind:
        inputs["input_ids"][0, 9:13] = IMAGE_TOKEN
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).long()
        inputs["pixel_values"] = torch.arange(16 * 24.0).view(16, 24).sin()
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    inputs |= {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    actual = parallel(cp, kind=kind).generate(**inputs)
    assert_same(actual.logits, stock(kind).generate(**inputs).logits)


@combinations(
    family=["Qwen3_5", "Qwen3_5Moe"],
    head=["ForCausalLM", "ForConditionalGeneration"],
    cp=[4, 2],
    quick=[("Qwen3_5", "ForConditionalGeneration", 4), ("Qwen3_5Moe", "ForCausalLM", 2)],
)
def test_generate(world, head, family, cp):
    world(4).run(compare_generation, family + head, cp)


def compare_methods():
    ids = tokens(1, 11).repeat(1, 3)
    for options in (
        {"num_beams": 2},
        {"cache_implementation": "static", "prefill_chunk_size": 10},
    ):
        actual = parallel(2).generate(ids, max_new_tokens=5, **options)
        assert actual.equal(stock().generate(ids, max_new_tokens=5, **options))


def test_other_decoding_methods(world):
    world(4).run(compare_methods)


def compare_prompt_lookup():
    ids = tokens(1, 11).repeat(1, 3)
    with pytest.warns(UserWarning, match="records its past is not split"):
        actual = parallel(2).generate(ids, max_new_tokens=5, prompt_lookup_num_tokens=3)
    assert actual.equal(stock().generate(ids, max_new_tokens=5))


@pytest.mark.skipif(
    series(transformers.__version__) < (5, 25), reason="transformers cannot roll Qwen3.5 back yet"
)
def test_prompt_lookup(world):
    world(4).run(compare_prompt_lookup)


def served_patched(patch_first):
    model = parallelize(patch(build()) if patch_first else build(), mesh(cp=2))
    model = model if patch_first else patch(model)
    results = serve(model, REQUESTS["static cache"], cache_state)
    assert "forward" in vars(model.model.layers[0].linear_attn), "the prefill undid the patch"
    return logits_of(results)


def logits_of(results):
    return {name: value for name, value in results.items() if name.startswith("logits")}


@pytest.mark.parametrize("patch_first", [True, False])
def test_with_a_patched_model_and_tp(world, patch_first):
    for logits in world(4).run(served_patched, patch_first):
        assert_same(logits, logits_of(expected("static cache")))


def unequal_head_sizes():
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
    assert_same(parallel(**sizes)(tokens(2, 30)).logits, stock(**sizes)(tokens(2, 30)).logits)


def test_unequal_head_sizes(world):
    world(2).run(unequal_head_sizes)


def bf16_logits():
    return parallel(dtype=torch.bfloat16)(tokens(4, 200)).logits


def test_bf16_is_as_near_to_fp32_as_stock_is(world):
    exact = stock()(tokens(4, 200)).logits
    allowed = 1.1 * (stock(dtype=torch.bfloat16)(tokens(4, 200)).logits - exact).norm()
    for logits in world(4).run(bf16_logits):
        assert (logits - exact).norm() <= allowed


def refusals():
    with pytest.raises(ValueError, match="exchange is 'hidden', expected 'boundary'"):
        parallelize(build(), mesh(), exchange="hidden")
    with pytest.raises(ValueError, match="linear_num_key_heads is 2, expected a multiple"):
        parallelize(build(), mesh(cp=1))
    with pytest.raises(ValueError, match="hidden_act is 'gelu'"):
        parallelize(build(hidden_act="gelu"), mesh())
    with pytest.raises(ValueError, match="linear_conv_kernel_dim is 5"):
        parallelize(build(linear_conv_kernel_dim=5), mesh())
    # These ask for gradients only after the forward has checked its inputs and weights.
    layers = parallel().model.layers
    for module in (
        layers[0].linear_attn.in_proj_qkv,
        layers[0].linear_attn.in_proj_a,
        layers[1].self_attn.v_proj,
    ):
        with (
            module.register_forward_hook(lambda module, args, output: output.requires_grad_()),
            pytest.raises(RuntimeError, match="is for inference and has no backward pass"),
        ):
            parallel()(tokens(1, 8))


def test_refusals(world):
    world(4).run(refusals)
