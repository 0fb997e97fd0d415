"""Which of a patched gated delta layer's calls the Ascend kernels take."""

import pytest
import torch
import transformers

from ci.emulators.ascend import EmulatedNpu
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from tests.models.qwen3_5 import tiny

CONV, CHUNK, UPDATE, NORM = (
    f"pk_{name}"
    for name in ("conv1d_qkv", "gated_delta_chunk", "gated_delta_update", "private_gated_norm")
)


class Recording(EmulatedNpu):
    def __init__(self):
        super().__init__("model")
        self.entries = []

    def run(self, entry, args, device):
        super().run(entry, args, device)
        self.entries.append(entry)


@pytest.fixture
def models(monkeypatch):
    """The stock one and the patched one, whose matmuls stay torch's, as on an NPU."""
    monkeypatch.setattr("prefillkit.models.linear.dense._SLOW_DTYPES", ())
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    pair = tiny.pair(**heads, linear_key_head_dim=128, linear_value_head_dim=128)
    return [model.bfloat16() for model in pair]


def is_close(patched, stock):
    return (patched.float() - stock.float()).norm() < 0.03 * stock.float().norm()


@pytest.mark.parametrize("has_norm", [True, False], ids=["this plugin", "one without the norm"])
def test_a_layer_is_fused_as_far_as_the_plugin_goes(models, has_norm):
    npu, hidden, results = Recording(), torch.randn(1, 71, 64).bfloat16(), []
    if not has_norm:
        npu.library.pk_private_gated_norm_workspace = None
    for model in models:
        layer = model.model.layers[0].linear_attn
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad(), route_cpu_tensors(npu, as_device=True):
            results.append([layer(x, cache) for x in hidden.split([70, 1], 1)])
    assert all(map(is_close, results[1], results[0]))
    fused = [CONV, CHUNK, NORM, CONV, UPDATE, NORM]
    assert npu.entries == [entry for entry in fused if has_norm or entry != NORM]


def test_without_the_libraries_a_layer_trains_on_our_delta_rule_and_else_on_stock(models):
    npu, (hidden, upstream), results = Recording(), torch.randn(2, 1, 70, 64).bfloat16(), []
    for model in models:
        layer = model.model.layers[0].linear_attn
        inputs = hidden.requires_grad_(), layer.conv1d.weight, layer.norm.weight
        with route_cpu_tensors(npu, as_device=True):
            results.append(torch.autograd.grad(layer(hidden), inputs, upstream))
    assert all(map(is_close, results[1], results[0]))
    assert set(npu.entries) == {CHUNK}
