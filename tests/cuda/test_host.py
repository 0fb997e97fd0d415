"""The host code: devices, streams, launches, and what it says when it cannot run."""

import ctypes
import re
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ci.emulators.cuda import H100, EmulatedGpu
from prefillkit.ops.conv1d_qkv.cases import Conv
from prefillkit.ops.gated_delta.cases import Delta
from prefillkit.ops.gated_norm.cases import Norm
from prefillkit.ops.runtime.library import cuda
from prefillkit.ops.runtime.library.abi import Status
from prefillkit.ops.runtime.library.backend import Backend
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.sparse_attention.cases import Attention
from prefillkit.ops.transpose_quant.cases import Quant
from tests.cuda.support import assert_passes, kernels_run, outcome

OPERATORS = {
    "conv": Conv(),
    "chunk": Delta((9,)),
    "update": Delta((1,), states="update"),
    "quant": Quant(),
    "norm": Norm(),
    "attention": Attention(1, chosen=250),
}
every_operator = pytest.mark.parametrize("spec", OPERATORS.values(), ids=OPERATORS)


@every_operator
def test_calls_run_on_the_given_device_and_stream(build, spec):
    gpu = EmulatedGpu(build, replace(H100, devices=4))
    gpu.device_index, gpu.stream = 3, 0x1234
    assert_passes(spec, gpu)
    assert {(launch.device, launch.stream) for launch in gpu.launches} == {(3, 0x1234)}
    current = torch.full((1,), -1, dtype=torch.int32).numpy()
    gpu.library.cudaGetDevice(current.ctypes)
    assert current == 0


@every_operator
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": 75}, "is sm_75, and every plugin needs sm_80 (Ampere) or later"),
        ({"driver_version": 11080}, "supports CUDA 11.8; install a driver for CUDA 1"),
        ({"driver_version": 0}, "there is no NVIDIA driver; install"),
        ({"devices": 0}, "invalid device ordinal"),
    ],
)
def test_an_unfit_machine_is_told_why(gpu, spec, changes, message):
    gpu.chip = replace(H100, **changes)
    assert message in outcome(spec, gpu).detail
    assert not gpu.launches


def test_a_cuda_12_driver_serves_cu12_and_points_cu13_users_to_it(build):
    result = outcome(Conv(), EmulatedGpu(build, replace(H100, driver_version=12040)))
    if build.variant.name == "cu12":
        assert result.status == "passed"
    else:
        assert "or replace this plugin with prefillkit-cu12" in result.detail


@pytest.mark.parametrize(
    ("spec", "kernels"),
    [
        (Conv(layout="sliced"), ["convolve"]),
        (Conv(layout="unaligned"), ["convolve"]),
        (Conv(head_dim=24), ["convolve_any"]),
        (Delta(), ["prepare", "scan"]),
        (Quant((128, 0) * 1344, 8), ["quantise"]),
        (Quant((128,) * 1537, 8), ["quantise"] * 2),
        (Quant(columns=7), ["quantise_any"]),
        (Quant((0, 0)), []),
        (Attention(1), ["attend16"]),
        (Attention(1, chosen=250), ["attend16", "merge"]),
        (Attention(0), []),
        (Norm((0, 128)), []),
        (Norm((0, 1032)), []),
    ],
)
def test_launches(gpu, spec, kernels):
    assert_passes(spec, gpu)
    assert kernels_run(gpu) == kernels


@pytest.mark.parametrize("name", ["cuda", "cpu"])
def test_a_null_pointer_gets_a_message_from_every_workspace_query(gpu, name):
    backend = gpu if name == "cuda" else CpuBackend()
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", backend.path], text=True)
    queries = re.findall(r"\bpk_\w+_workspace$", symbols, re.M)
    assert len(queries) >= 6
    for query in queries:
        for size, message in (
            (None, b"bytes is null"),
            ((ctypes.c_int64 * 1)(), b"struct is null"),
        ):
            assert getattr(backend.library, query)(None, None, size) == Status.INVALID_ARGUMENT
            assert message in backend.library.pk_last_error()


def test_the_context_holds_torchs_current_stream(build, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", {2: 0xABC}.get)
    context = cuda.CudaBackend(build.library).context(torch.device("cuda", 2))
    assert (context.device, context.stream) == (2, 0xABC)


def test_the_installed_plugin_is_found_by_torchs_cuda_version(build, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", build.variant.toolkit)
    backend = cuda.load_cuda()
    assert (backend.name, backend.path.parent.name) == ("cuda", f"prefillkit_{build.variant.name}")


def test_a_torch_without_cuda_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "version", SimpleNamespace(cuda=None))
    with pytest.raises(RuntimeError, match="is not a CUDA build"):
        cuda.load_cuda()


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a driver")
def test_the_real_runtime_reports_a_missing_driver(build):
    assert "NVIDIA driver" in outcome(Conv(), Backend(build.library)).detail
