"""The speed gate fails on planted faults."""

import re
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ci.emulators.cuda import H100, EmulatedGpu, Mode
from ci.gates.cuda import speed
from ci.gates.cuda.machine_code import read_machine_code
from ci.gates.cuda.traffic import BUDGETS, Budget, measure_traffic
from prefillkit import ops
from prefillkit.ops.gated_delta.workloads import DeltaRule
from prefillkit.ops.gated_norm.workloads import Norm
from prefillkit.ops.runtime.gating.case import FP32
from prefillkit.ops.transpose_quant.cases import E8M0, Quant
from prefillkit.ops.transpose_quant.workloads import Quantisation
from tests.cuda.support import faulty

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
    assert not problems(replace(scan, architecture=120))
    assert "0 warps are resident" in problems(replace(scan, architecture=120), (128, 100 << 10))
    assert "0 instructions match HMMA" in problems(without("HMMA"))
    assert "0 instructions match STG" in problems(without(r"STG.*128"))


TWICE = r"@p ld\.global[^;]*;", r"\g<0>\g<0>"
TOO_MUCH = "L2 traffic is 1.66"
#: An extra load of one column of the shared tile, beside each barrier of the warp.
COLUMN = "{ .reg .b32 t; mov.u32 t, %tid.x; shl.b32 t, t, 7; ld.shared.u32 t, [t]; }"
CONFLICT = r"bar\.warp\.sync", COLUMN + r"\g<0>"


@pytest.mark.parametrize(
    ("kernel", "fault", "workload", "budget", "problem"),
    [
        ("quantise", TWICE, Quantisation([128], 256, CPU), "quant/200-experts", TOO_MUCH),
        ("norm_narrow", TWICE, Norm(64, 128, CPU), "norm/27B-tp2-gated-64", TOO_MUCH),
        ("prepare", CONFLICT, DeltaRule([32], 1, 1, CPU), "delta/27B-tp2-512", "bank conflicts"),
    ],
)
def test_faults_in_traffic_fail(build, kernel, fault, workload, budget, problem):
    found = measure_traffic(workload, faulty(build, kernel, *fault, Mode.COUNT_TRAFFIC))
    assert problem in " ".join(found.problems(BUDGETS[budget]))


@pytest.mark.parametrize("scales", [None, FP32, E8M0], ids=["bf16", "fp8", "e8m0"])
def test_a_routers_own_counts_and_fp8_input_take_one_pass(build, scales):
    spec = Quant((130, 0, 77, 256), 1024, scales=scales, pad=True)
    inputs = spec.draw_inputs() | {"tokens_per_expert": list(spec.counts), "pad": True}
    workload = SimpleNamespace(run=lambda: ops.fused_transpose_split_quant(**inputs))
    found = measure_traffic(workload, EmulatedGpu(build, H100, Mode.COUNT_TRAFFIC))
    # A block asks L2 for a whole sector to get a row's one scale: 292 bytes in place of 264.
    assert not list(found.problems(Budget(l2=1.11 if scales else 1.05, dram=1.05)))


@pytest.mark.nightly
def test_the_whole_build_has_the_promised_architectures(build):
    promised = {name for name in build.variant.architectures if name.startswith("sm_")}
    assert {f"sm_{architecture}" for architecture in build.architectures} == promised


def test_the_gate_exits_with_its_problems(build, monkeypatch, capsys):
    name = "update/27B-tp2-batch4"
    monkeypatch.setattr(speed, "BUDGETS", {name: replace(BUDGETS[name], l2=0.9)})
    monkeypatch.setattr(speed, "read_machine_code", lambda *_: [])
    assert speed.main([build.variant.name]) == 1
    printed = capsys.readouterr().out
    assert f"FAILED {name}: L2 traffic" in printed
    assert "FAILED quant/200-experts has no budget" in printed
    assert "FAILED scan has no machine code" in printed
