"""Which of a patched gated delta layer's calls the CUDA plugin takes."""

from dataclasses import replace

import pytest
import torch
import transformers

from ci.emulators.cuda import H100
from prefillkit.ops.runtime.gating.case import BF16, FP32
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from tests.models.qwen3_5 import tiny


def outputs(gpu, dtype=BF16, **sizes):
    """The stock layer's and the patched one's, for a prompt and then a step."""
    hidden, results = torch.randn(1, 6, 64).to(dtype), []
    for model in tiny.pair(**sizes):
        layer = model.to(dtype).model.layers[0].linear_attn
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad(), route_cpu_tensors(gpu, as_device=True):
            results.append(torch.cat([layer(x, cache) for x in hidden.split([5, 1], 1)], 1).float())
    return results


@pytest.fixture(autouse=True)
def only_the_gpus_kernels(monkeypatch):
    monkeypatch.setattr("prefillkit.models.linear.dense._SLOW_DTYPES", ())


def operators(gpu):
    names = ("conv", "delta", "norm")
    return {name for name in names for launch in gpu.launches if name in launch.kernel}


@pytest.mark.parametrize("has_norm", [True, False])
def test_a_layer_is_fused_as_far_as_the_plugin_goes(gpu, has_norm):
    if not has_norm:
        gpu.library.pk_private_gated_norm_workspace = None
    stock, patched = outputs(gpu)
    assert (patched - stock).norm() < 0.03 * stock.norm()
    assert operators(gpu) == {"conv", "delta", "norm"} - (set() if has_norm else {"norm"})


@pytest.mark.parametrize(
    ("options", "architecture", "reason"),
    [
        ({"dtype": FP32}, 90, "expected bfloat16 or float16"),
        ({"linear_key_head_dim": 256, "linear_value_head_dim": 64}, 90, "expected at most 128"),
        ({}, 75, "needs sm_80"),
    ],
)
def test_what_the_kernels_refuse_runs_the_stock_layer(gpu, options, architecture, reason):
    gpu.chip = replace(H100, architecture=architecture)
    with pytest.warns(UserWarning, match=f"transformers' gated delta layers because of .*{reason}"):
        stock, patched = outputs(gpu, **options)
    assert (patched - stock).norm() < 0.03 * stock.norm()
    assert operators(gpu) <= {"norm"}
