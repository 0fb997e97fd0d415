"""Which path DeepSeek-V4's attention takes for CUDA tensors."""

from dataclasses import replace

import pytest
import torch

from ci.emulators.cuda import H100
from prefillkit.models import backends
from prefillkit.models.deepseek_v4 import selection as choosing
from prefillkit.ops.runtime.gating.case import BF16, FP16, FP32
from prefillkit.ops.runtime.library import cuda, plugins, selection
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.sparse_attention.native import ENTRY


class OnGpu(torch.Tensor):
    is_cuda, is_cpu = True, False


def takes(dtype=BF16, size=512, layer=None):
    return choosing.has_kernel(
        ENTRY,
        layer or torch.nn.Module(),
        torch.zeros(1, 2, 4, size, dtype=dtype).as_subclass(OnGpu),
    )


@pytest.fixture(autouse=True)
def plugin(gpu):
    with route_cpu_tensors(gpu, as_device=True):
        yield
    backends._refusal.cache_clear()
    assert not gpu.calls


def test_what_the_kernel_takes():
    assert all(takes(dtype, size) for dtype in (BF16, FP16) for size in (16, 512))


@pytest.mark.parametrize(
    ("dtype", "size", "reason"),
    [
        (FP32, 512, "expected bfloat16 or float16"),
        (torch.float64, 512, "is torch.float64"),
        (BF16, 12, "multiples of 8"),
        (BF16, 576, "at most 512"),
    ],
)
def test_what_the_kernel_refuses_runs_in_plain_torch(dtype, size, reason):
    with pytest.warns(UserWarning, match=f"in plain torch because of .*{reason}") as warned:
        layer = torch.nn.Module()
        assert not takes(dtype, size, layer) and not takes(dtype, size, layer)
    assert len(warned) == 1


def test_an_old_gpu_runs_plain_torch(gpu):
    gpu.chip = replace(H100, architecture=75)
    with pytest.warns(UserWarning, match="needs sm_80"):
        assert not takes()


def test_a_plugin_without_the_operator_runs_plain_torch(gpu):
    gpu.library.pk_sparse_attention_workspace = None
    with pytest.warns(UserWarning, match="lacks the operator sparse_attention; upgrade it"):
        assert not takes()


def test_a_missing_plugin_runs_plain_torch(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(plugins, "installed_plugins", list)
    monkeypatch.setattr(selection, "load_backend", lambda _: cuda.load_cuda())
    with route_cpu_tensors(None), pytest.warns(UserWarning, match=r'install "\w+\[cu12'):
        assert not takes()


def test_other_devices_do_not_ask_the_plugin():
    with route_cpu_tensors(None):
        assert choosing.has_kernel(ENTRY, None, torch.empty(1, 12))
    elsewhere = torch.empty(1, 512, dtype=BF16, device="meta")
    assert not choosing.has_kernel(ENTRY, None, elsewhere)
