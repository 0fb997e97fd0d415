"""The speed gate fails on planted faults, and the GPU command works as far as it can here."""

import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ci.emulators.cuda import H100, EmulatedGpu, Mode
from ci.gates.cuda import hardware, on_gpu, speed, timings
from ci.gates.cuda.graphs import graph_cases
from ci.gates.cuda.machine_code import read_machine_code
from ci.gates.cuda.traffic import BUDGETS, measure_traffic
from ci.gates.report import read_report
from prefillkit import ops
from prefillkit.bench.workloads import Convolution, DeltaRule, Quantisation
from prefillkit.ops.runtime.selection import route_cpu_tensors
from tests.cuda.support import target_of, with_fault

CPU = torch.device("cpu")
SCAN_SHAPE = (128, 75 << 10)


def test_faults_in_machine_code_fail(build):
    scan = next(code for code in read_machine_code(build, 90) if code.kernel == "scan")

    def problems(code, shape=SCAN_SHAPE):
        return " ".join(code.problems(*shape))

    def without(pattern):
        kept = {op: n for op, n in scan.opcodes.items() if not re.match(pattern, op)}
        return replace(scan, opcodes=Counter(kept))

    assert not problems(scan)
    assert "spills" in problems(replace(scan, local_bytes=8))
    assert "spills" in problems(replace(scan, opcodes=scan.opcodes + Counter(["STL.64"])))
    assert "4 warps are resident" in problems(scan, (128, 120 << 10))
    assert "4 warps are resident" in problems(replace(scan, registers=264))
    assert "0 instructions match HMMA" in problems(without("HMMA"))
    assert "0 instructions match STG" in problems(without(r"STG.*128"))


def traffic_problems(build, workload, budget, kernel, pattern, replacement):
    ptx = with_fault(build.ptx(90), kernel, lambda text: re.sub(pattern, replacement, text))
    found = measure_traffic(workload, EmulatedGpu(build, H100, Mode.COUNT_TRAFFIC, ptx))
    return " ".join(found.problems(BUDGETS[budget]))


def test_reading_twice_fails(build):
    workload, twice = Quantisation([128], 256, CPU), (r"@p ld\.global[^;]*;", r"\g<0>\g<0>")
    problems = traffic_problems(build, workload, "quant/200-experts", "quantise", *twice)
    assert "L2 traffic is 1.66" in problems


def test_bank_conflicts_fail(build):
    # An extra load of one column of the shared tile, beside each barrier of the warp.
    column = "{ .reg .b32 t; mov.u32 t, %tid.x; shl.b32 t, t, 7; ld.shared.u32 t, [t]; }"
    fault = ("prepare", r"bar\.warp\.sync", column + r"\g<0>")
    budget = "delta/27B-tp2-512"
    assert "bank conflicts" in traffic_problems(build, DeltaRule([32], 1, 1, CPU), budget, *fault)


def test_the_gate_exits_with_its_problems(build, monkeypatch, capsys):
    name = "update/27B-tp2-batch4"
    monkeypatch.setattr(speed, "BUDGETS", {name: replace(BUDGETS[name], l2=0.9)})
    monkeypatch.setattr(speed, "read_machine_code", lambda *_: [])
    assert speed.main([build.variant.name]) == 1
    printed = capsys.readouterr().out
    assert f"FAILED {name}: L2 traffic" in printed
    assert "FAILED quant/200-experts has no budget" in printed
    assert "FAILED scan has no machine code" in printed


@pytest.mark.parametrize("stale", [False, True])
def test_the_graph_check_tells_a_replay_from_stale_results(gpu, tmp_path, stale):
    def capture(call):
        outputs = call()
        return (lambda: outputs) if stale else call

    cases = [case for case in graph_cases(capture) if not (stale and "split" in case.name)]
    assert on_gpu.check("graphs", cases, target_of(gpu), tmp_path / "report.json") != stale
    statuses = {result["status"] for result in read_report(tmp_path / "report.json")["results"]}
    assert statuses == {"failed" if stale else "passed"}


@pytest.mark.parametrize(
    "build_work", [lambda: Convolution([40], 1, 2, CPU), lambda: Quantisation([256], 64, CPU)]
)
def test_the_compiled_peers_compute_the_same(gpu, build_work):
    work = build_work()
    ((_, peer),) = timings.peers(work, lambda function: function)
    with route_cpu_tensors(gpu):
        ours = work.run()
    for theirs, expected in zip(peer(), ours, strict=True):
        expected = (expected[0] if isinstance(expected, list) else expected).float()
        assert (theirs.float().view_as(expected) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("heads_done", [3, 1])
def test_a_peer_that_skips_heads_is_not_timed(gpu, monkeypatch, heads_done):
    def rule(*tokens, **options):
        out, state = ops.reference.chunk_gated_delta_rule(*tokens, **options)
        out[:, :, heads_done:] = 0
        return out, state

    rules = SimpleNamespace(chunk_gated_delta_rule=rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", rules)
    monkeypatch.setattr(timings, "find_spec", lambda _: True)
    monkeypatch.setattr(timings, "device_microseconds", lambda calls: dict.fromkeys(calls, 2.0))
    with route_cpu_tensors(gpu):
        row = timings.time_workload("delta", DeltaRule([9, 5], 1, 3, CPU))
    assert ("flash-linear-attention" in row["microseconds"]) == (heads_done == 3)


def test_a_broken_peer_leaves_the_other_timings(monkeypatch, capsys):
    monkeypatch.setattr(timings, "peers", lambda *_: [("peer", lambda: 1 / 0)])
    monkeypatch.setattr(timings, "device_microseconds", lambda calls: dict.fromkeys(calls, 2.0))
    row = timings.time_workload("conv", Convolution([4], 1, 1, CPU))
    assert row["microseconds"] == {"prefillkit": 2.0, "copy": 2.0}
    assert "the peer does not run: ZeroDivisionError" in capsys.readouterr().out


def test_the_gpu_steps_need_nothing_installed_but_torch(build, tmp_path):
    hardware.lay_out(tmp_path / "site", build.library, build.variant.name)
    program = f"""
import sys, torch
sys.modules.update(dict.fromkeys(["rich", "nox", "pytest", "rattler", "tomllib", "tomli"]))
sys.meta_path = [f for f in sys.meta_path if "ScikitBuild" not in type(f).__name__]
torch.version.cuda = "{build.variant.toolkit}"
import prefillkit
from ci.gates.cuda import hardware, on_gpu
print(prefillkit.__file__, on_gpu.targets_named("cuda")[0].backend.path)
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    paths = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert [path.startswith(str(tmp_path)) for path in paths.split()] == [True, True]


def test_a_missing_sanitizer_is_not_a_pass(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "find_tool", lambda _: None)
    assert hardware._run_step("memcheck", tmp_path, tmp_path).startswith("NOT RUN")


@pytest.fixture
def gpu_machine(monkeypatch, tmp_path):
    """Runs the GPU command beside a torch for CUDA 13, and gives the plugins that it laid out."""
    (tmp_path / "torch.py").write_text(
        "class cuda: is_available = lambda: True\nclass version: cuda = '13.0'\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(hardware, "compile_library", lambda *_: None)
    monkeypatch.setattr(hardware, "_run_step", lambda *_: "passed")

    def run(nvcc_release):
        (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho tools, release {nvcc_release}, V1\n")
        (tmp_path / "nvcc").chmod(0o755)
        variants = []
        monkeypatch.setattr(hardware, "lay_out", lambda *given: variants.append(given[-1]))
        assert hardware.main([]) == 0
        return variants

    return run


def test_the_gpu_build_is_the_plugin_that_torch_asks_for(gpu_machine):
    assert gpu_machine("12.8") == ["cu13"]


def test_an_nvcc_that_predates_the_architectures_is_refused(gpu_machine, capsys):
    with pytest.raises(SystemExit):
        gpu_machine("12.6")
    assert "is from CUDA 12.6; put 12.8 or later" in capsys.readouterr().err
