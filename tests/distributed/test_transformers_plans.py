"""`patch` on a model that transformers itself has sharded over two ranks."""

from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.distributed import DistributedConfig

import prefillkit
from prefillkit.models.linear import dense
from tests.distributed.cases import nightly
from tests.models.qwen3_5.tiny import assert_runs, build, ids, logits

SIZES = {"num_key_value_heads": 2, "vocab_size": 98}


def compare_sharded(folder, sizes):
    config = DistributedConfig(**sizes)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
    assert any(type(parameter) is not nn.Parameter for parameter in model.parameters())
    with torch.no_grad(), mock.patch.object(dense, "_SLOW_DTYPES", (torch.float32,)):
        expected = logits(build("Qwen3_5Moe", **SIZES), ids(1, 20))
        assert_runs(prefillkit.patch(model), expected)
        assert_runs(prefillkit.unpatch(model), expected, 0)


@pytest.mark.parametrize("sizes", [nightly({"tp_size": 2}), {"tp_size": 2, "ep_size": 2}], ids=str)
def test_a_sharded_model_is_fused(world, sizes, tmp_path):
    build("Qwen3_5Moe", **SIZES).save_pretrained(tmp_path)
    world(2).run(compare_sharded, tmp_path, sizes)
