"""`quantize` on a model that is split over ranks."""

import peft
import pytest
import torch
from torch import nn

from prefillkit import patch, quantize
from prefillkit.distributed import RankMismatchError, from_pretrained, parallelize
from tests.distributed.families import needs_deepseek
from tests.distributed.serving import only_split
from tests.distributed.test_training import gradients_of, packed
from tests.distributed.world import mesh
from tests.models import tiny
from tests.models.quantizing.small import build, error, int8_names, logits

pytestmark = pytest.mark.nightly


def split(kind):
    expected = logits(build(kind))
    with only_split():
        for model in (
            parallelize(quantize(build(kind)), mesh()),
            quantize(parallelize(build(kind), mesh())),
            quantize(parallelize(build(kind), mesh(cp=1))),
        ):
            assert int8_names(model) and error(logits(model), expected) < 0.06
    with pytest.raises(ValueError, match="blocks of 64, which a share would split"):
        parallelize(quantize(build(kind)), mesh(cp=1))


@pytest.mark.parametrize("kind", ["Qwen3_5Moe", pytest.param("DeepseekV4", marks=needs_deepseek)])
def test_cp_in_either_order_and_tp_first(world, kind):
    world(2).run(split, kind)


WIDE = {
    "Qwen3_5Moe": {"num_attention_heads": 4, "linear_value_head_dim": 32, "attention_bias": True}
    | {"shared_expert_intermediate_size": 128},
    "DeepseekV4": {"o_groups": 2, "o_lora_rank": 64, "index_topk": 8},
}


def cut_in_int8(kind):
    def quantized():
        every_expert = {"moe_intermediate_size": 128, "num_experts_per_tok": 4}
        return quantize(tiny.build(kind, **WIDE[kind], **every_expert))

    whole, model = quantized(), parallelize(quantized(), mesh(cp=1))
    with only_split():
        assert error(logits(model), logits(whole)) < 0.06
    own, halves = mesh(cp=1).get_local_rank("tp"), whole.model.layers[1].mlp.experts.down_proj
    assert model.model.layers[1].mlp.experts.down_proj.codes.equal(halves.codes.chunk(2, 2)[own])

    differing = quantized()
    differing.model.layers[1].mlp.experts.down_proj.codes[0, 0, 0] += own
    with pytest.raises(RankMismatchError, match=r"down_proj\.codes before it was cut"):
        logits(parallelize(differing, mesh(cp=1)))


@pytest.mark.parametrize("kind", ["Qwen3_5Moe", pytest.param("DeepseekV4", marks=needs_deepseek)])
def test_tp_cuts_a_quantized_model(world, kind):
    world(2).run(cut_in_int8, kind)


def lora_on_int8():
    def adapted():
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(quantize(build()), config).train()

    model, one = parallelize(adapted(), mesh(), train=True), patch(adapted())
    for each in (model, one):
        with only_split():
            each(**packed(30, 9)).loss.backward()
    actual, expected = (
        torch.cat([g.flatten() for g in gradients_of(m).values()]) for m in (model, one)
    )
    # A last bit that differs can round an input to the next int8 value.
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_lora_trains_on_int8_weights(world):
    world(2).run(lora_on_int8)


def beside_packed_weights(folder):
    model = from_pretrained(folder, mesh(), dtype=torch.float32)
    with pytest.raises(ValueError, match="already packed"):
        quantize(model)
    attention = model.model.layers[0].self_attn
    torch.manual_seed(0)
    attention.o_b_proj = nn.Linear(attention.o_b_proj.in_features, model.config.hidden_size)
    expected = logits(model)
    assert error(logits(quantize(model)), expected) < 0.06 and len(int8_names(model)) == 1


@needs_deepseek
def test_packed_weights_stay_packed(world, tmp_path):
    from tests.models.deepseek_v4.packed import write

    write(tmp_path)
    world(2).run(beside_packed_weights, tmp_path)
