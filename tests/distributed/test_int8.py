"""`quantize` on a model that is split over ranks."""

import pytest
import torch
from torch import nn

from prefillkit import quantize
from prefillkit.distributed import from_pretrained, parallelize
from tests.distributed.families import needs_deepseek
from tests.distributed.serving import only_split
from tests.distributed.world import mesh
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
    with pytest.raises(ValueError, match="TP cannot shard a quantized model"):
        parallelize(quantize(build(kind)), mesh(cp=1))


@pytest.mark.parametrize("kind", ["Qwen3_5Moe", pytest.param("DeepseekV4", marks=needs_deepseek)])
def test_cp_in_either_order_and_tp_first(world, kind):
    world(2).run(split, kind)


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
