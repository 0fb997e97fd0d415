"""An accelerator's kernel is compared with the reference before it is used. The CPU's stand in."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from prefillkit import ops
from prefillkit.doctor import doctor
from prefillkit.ops.conv1d_qkv.native import ENTRY as CONVOLUTION
from prefillkit.ops.runtime.library import selection
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.limits import FLOATS
from prefillkit.ops.runtime.pytorch import first_use
from prefillkit.ops.runtime.pytorch.entry_point import entry_points
from tests.ops.unmet import Unmet

CPU, BF16 = torch.device("cpu"), torch.bfloat16
REPORT = "causal_conv1d_qkv is not used on cpu.* times the tolerance. Please report this"
ON_ACCELERATORS = [entry for entry in entry_points().values() if len(entry.takes) > 1]


def convolve(dtype=BF16, pool=None):
    x, weight = torch.ones(5, 128, dtype=dtype), torch.ones(128, 4, dtype=dtype)
    cache = {} if pool is None else {"conv_states": pool, "has_initial_state": False}
    return ops.causal_conv1d_qkv(x, weight, q_dim=0, k_dim=0, v_dim=128, **cache)[2]


def on(backend):
    return selection.route_cpu_tensors(backend, as_device=True)


@pytest.mark.parametrize("entry", ON_ACCELERATORS, ids=lambda entry: entry.operator)
def test_every_kernel_has_cases_that_it_can_fail(entry):
    for backend in entry.takes.keys() - {"cpu"}:
        for dtype in (dtype for dtype in FLOATS if not entry.refusal(backend, dtype=dtype)):
            assert first_use.cases_for(entry, backend, dtype)
    with on(Unmet()):
        assert first_use.fault(entry, CPU) is None
    with on(Unmet(entry.name)):
        assert "does not match the reference" in first_use.fault(entry, CPU, BF16)


def test_a_right_kernel_is_compared_once_for_each_dtype():
    with on(Unmet()) as backend:
        for dtype in (BF16, torch.float16):
            for calls in (1 + len(first_use.cases_for(CONVOLUTION, "cpu", dtype)), 1, 1, 1):
                backend.calls = 0
                convolve(dtype)
                assert backend.calls == calls


def test_a_wrong_kernel_raises_every_time_and_writes_nothing():
    pool = torch.zeros(1, 128, 3, dtype=BF16)
    with on(Unmet(CONVOLUTION.name, only=BF16)) as backend:
        for _ in range(3):
            with pytest.raises(RuntimeError, match=REPORT):
                convolve(pool=pool)
        assert backend.calls == 1 and not pool.any()
        assert convolve(torch.float16).isfinite().all()


def test_a_kernel_that_does_not_launch_is_not_used_but_a_lack_of_memory_is_no_verdict():
    errors = [RuntimeError("no kernel image"), torch.OutOfMemoryError("full")]

    class Failing(Unmet):
        def run(self, *_):
            raise errors.pop()

    with on(Failing()):
        with pytest.raises(torch.OutOfMemoryError):
            convolve()
        assert "no kernel image" in first_use.fault(CONVOLUTION, CPU, BF16)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def everything_at_once():
    with default_dtype(BF16), torch.device("meta"), torch.autocast("cpu"), FakeTensorMode():
        yield


@pytest.mark.parametrize(
    "setting",
    [everything_at_once, torch.inference_mode, lambda: default_dtype(torch.float64)],
    ids=["modes", "inference", "float64"],
)
def test_the_callers_settings_change_no_verdict_and_its_random_state_is_kept(setting):
    state = torch.get_rng_state()
    with on(Unmet()) as backend, setting():
        faults = [first_use.fault(entry, CPU, BF16) for entry in ON_ACCELERATORS]
    assert not any(faults) and backend.calls >= len(faults)
    assert torch.equal(torch.get_rng_state(), state)


def test_threads_wait_for_one_verdict():
    start = threading.Barrier(4)

    def call(_):
        start.wait()
        with pytest.raises(RuntimeError, match=REPORT):
            convolve()

    with on(Unmet(CONVOLUTION.name)) as backend, ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(4)))
    assert backend.calls == 1


def test_a_capture_puts_the_comparison_off(monkeypatch):
    with on(Unmet(CONVOLUTION.name)) as backend:
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="before capturing"):
            patch.setattr(first_use, "is_capturing", lambda _: True)
            for _ in range(3):
                convolve()
        assert backend.calls == 3
        with pytest.raises(RuntimeError, match=REPORT):
            convolve()


@pytest.mark.nightly
@pytest.mark.parametrize("wrong", [None, CONVOLUTION.name])
def test_a_compiled_call_is_compared_too(wrong):
    torch.compiler.reset()
    compiled = torch.compile(convolve, backend="aot_eager", fullgraph=True)
    expected = convolve()
    with on(Unmet(wrong)):
        if wrong:
            with pytest.raises(RuntimeError, match=REPORT):
                compiled()
        else:
            assert torch.equal(compiled(), expected)


def test_only_an_accelerators_backend_is_compared(monkeypatch):
    monkeypatch.setitem(selection._LOADERS, "npu", CpuBackend)
    load = selection.load_backend.__wrapped__
    assert [load(kind).checks_first_use for kind in ("cpu", "npu")] == [False, True]
    assert selection.load_triton.__wrapped__().checks_first_use


def test_doctor_runs_every_operator_and_names_a_wrong_one(capsys, monkeypatch):
    monkeypatch.setenv("PREFILLKIT_REPLAY", "1")
    with on(Unmet("pk_sparse_attention")):
        assert not doctor()
    printed = capsys.readouterr().out
    (well,) = (line for line in printed.splitlines() if line.endswith(": they match the reference"))
    assert {*well.replace(":", ",").split()} >= {
        f"{name}," for name in entry_points() if name != "sparse_attention"
    }
    assert "PROBLEM: sparse_attention: it does not match the reference" in printed
    assert "PREFILLKIT_REPLAY=1" in printed


def test_doctor_goes_through_every_gpu_and_says_what_each_lacks(capsys, monkeypatch):
    gpu = SimpleNamespace(name="T4", major=7, minor=5, multi_processor_count=40)
    gpu.shared_memory_per_block_optin = 64 << 10
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr("torch.utils.collect_env.get_nvidia_driver_version", lambda _: "580.1")
    monkeypatch.setattr("prefillkit.ops.runtime.library.plugins.installed_plugins", list)
    monkeypatch.setattr("prefillkit.doctor._cpu", list)
    assert not doctor()
    printed = capsys.readouterr().out
    for device in ("cuda:0", "cuda:1"):
        assert re.search(f"{device} +T4, sm_75.* driver 580.1", printed)
        assert re.search(rf"{device} +PROBLEM: .*sparse_attention: .*prefillkit\[cu13\]", printed)
        assert re.search(f"{device} +PROBLEM: .*index_topk.*need sm_80", printed)
