"""A model gives the same bits with gradients on and off. Every new kernel must keep that.

In 16 bits, one other rounding can change a router's choice, and a token's probability threefold.
"""

import peft
import pytest
import torch

from prefillkit.models.deepseek_v4 import selection
from prefillkit.models.linear import dense
from tests.models.qwen3_5.tiny import assert_same_gradients, gradients, logits
from tests.models.tiny import BOTH, FAMILIES, build, ids, needs_deepseek, patched

TOKENS = ids(2, 70)
BATCHES = {
    "plain": {},
    "uncached": {"use_cache": False},
    "padded": {"attention_mask": torch.arange(70) >= torch.tensor([[0], [33]])},
    "packed": {"position_ids": torch.arange(70)[None] % 41},
}


@pytest.fixture(autouse=True)
def every_route(monkeypatch):
    monkeypatch.setattr(dense, "_SLOW_DTYPES", (torch.float32, torch.bfloat16))
    monkeypatch.setattr(selection, "_TILE_TOKENS", 60)


def assert_same_bits(model, **options):
    def run():
        torch.manual_seed(0)
        return logits(model, TOKENS, **options)

    with torch.no_grad():
        expected = run()
    assert (actual := run()).requires_grad and torch.equal(actual, expected)


@pytest.mark.filterwarnings("ignore:prefillkit runs one sequence")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_training", [False, True])
def test_in_bf16(family, is_training):
    model = patched(family, strict=False).bfloat16().train(is_training)
    for options in BATCHES.values():
        assert_same_bits(model, **options)


@pytest.mark.parametrize("family", ["Qwen3_5Moe", *BOTH])
def test_in_fp32_under_autocast_and_with_checkpointing(family):
    model = patched(family).train()
    assert_same_bits(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_bits(model)


@needs_deepseek
@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("has_kernels", [True, False], ids=["kernels", "plain torch"])
def test_deepseeks_gradients_are_stocks(is_training, has_kernels, monkeypatch):
    monkeypatch.setattr(selection, "has_kernel", lambda *_: has_kernels)
    models = patched("DeepseekV4").train(is_training), build("DeepseekV4").train(is_training)
    losses = (model(TOKENS, **BATCHES["padded"], labels=TOKENS).loss for model in models)
    assert_same_gradients(*map(gradients, models, losses))


@needs_deepseek
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_deepseeks_dropout_as_the_stock_model_does(reentrant):
    def step(model):
        torch.manual_seed(0)
        targets = r".*self_attn.*(q_._proj|kv_proj|gate_proj|weights_proj|o_b_proj)"
        config = peft.LoraConfig(
            r=2, target_modules=targets, lora_dropout=0.2, init_lora_weights=False
        )
        model = peft.get_peft_model(model, config).train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return gradients(model, model(TOKENS, labels=TOKENS).loss)

    assert_same_gradients(step(patched("DeepseekV4")), step(build("DeepseekV4")))


@needs_deepseek
def test_deepseeks_second_derivatives():
    results = []
    for model in (patched("DeepseekV4"), build("DeepseekV4")):
        model.set_experts_implementation("eager")
        weights = list(model.model.layers[1].self_attn.q_a_proj.parameters())
        loss = model(TOKENS[:, :20], labels=TOKENS[:, :20].clone()).loss
        (slope,) = torch.autograd.grad(loss, weights, create_graph=True)
        results.append(gradients(model, slope.square().sum()))
    assert_same_gradients(*results)
