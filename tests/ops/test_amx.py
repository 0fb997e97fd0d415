"""The amx level's machine code on the model of the tiles, and the model itself.

Where the chip has AMX, the other tests run the level on it.
"""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from ci.emulators.cpu.amx import with_traps
from ci.gates.accuracy import run_cases
from ci.gates.cases import all_cases
from ci.gates.targets import Target
from prefillkit import ops
from prefillkit.ops.runtime.library import amx
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from tests.ops.inputs import chunk_call, conv_call, outcome

CASES = (
    "chunk/bf16-ragged",
    "chunk/bf16-size-100-72",
    "sparse/bf16-indices",
    "sparse/bf16-heads-17-size-33",
    "topk/bf16-normal",
    "attention/bf16-heads-3-size-48",
    "gradients/attention/bf16-heads-3-size-48",
)
#: As trap.cpp numbers them.
LACKS = {"cpuid-bits": 1, "permission": 2, "right-sums": 3}


@pytest.mark.parametrize("name", CASES)
def test_a_case_passes_on_the_tiles_and_leaves_them_released(amx_machine, name):
    (case,) = (case for case in all_cases() if case.name == name)
    target = Target("cpu:amx", CpuBackend("amx", amx_machine.library), torch.device("cpu"))
    assert target.backend.isa == "amx"
    before = amx_machine.model.amx_model_products()
    (result,) = run_cases([case], [target])
    assert result.status == "passed", result
    assert amx_machine.model.amx_model_products() > before
    assert amx_machine.model.amx_model_configured_threads() == 0


def test_other_operators_run_at_the_default_level(amx_machine):
    call, outcomes = conv_call(), []
    for isa in ("amx", "avx512"):
        with route_cpu_tensors(CpuBackend(isa, amx_machine.library)):
            outcomes.append(outcome(ops.causal_conv1d_qkv, call))
    assert outcomes[0] == outcomes[1]


def test_it_is_not_the_default_and_asks_for_nothing_until_it_is_named(amx_machine, tmp_path):
    backend = CpuBackend("", amx_machine.fresh_library(tmp_path))
    with amx_machine.restarted(), route_cpu_tensors(backend):
        ops.chunk_gated_delta_rule(**chunk_call())
        assert not amx_machine.model.amx_model_swap_permission(False)
        assert backend.isas()[:3] == [backend.isa, "amx", "avx512bf16"]
        assert backend.isa == "avx512"


@pytest.mark.parametrize("lack", LACKS)
def test_a_machine_that_lacks_something_does_not_run_it(amx_machine, tmp_path, lack):
    with amx_machine.restarted(LACKS[lack]):
        backend = CpuBackend("amx", amx_machine.fresh_library(tmp_path))
        assert "amx" not in backend.isas()
        with route_cpu_tensors(backend), pytest.raises(ValueError, match="is 'amx', expected"):
            ops.chunk_gated_delta_rule(**chunk_call())


@pytest.mark.parametrize(
    ("has_amx", "limit", "expected"),
    [(False, "", False), (True, "", True), (True, "avx512_core_amx", True), (True, "AVX2", False)],
)
def test_torch_uses_the_tiles_unless_it_is_held_below_them(monkeypatch, has_amx, limit, expected):
    monkeypatch.setattr(amx, "has_amx", lambda: has_amx)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    monkeypatch.delenv("DNNL_MAX_CPU_ISA", raising=False)
    assert amx._torch_uses_tiles() == expected


@pytest.fixture(scope="module")
def program(amx_machine, tmp_path_factory):
    path = tmp_path_factory.mktemp("amx") / "faults"
    flags = ["-std=c++17", "-O1", "-mamx-tile", "-mamx-bf16", "-DPK_ISA=amx", "-pthread"]
    subprocess.run(
        ["c++", *flags, Path(__file__).with_name("amx_faults.cpp"), "-o", path], check=True
    )
    path.write_bytes(with_traps(path))
    env = os.environ | {"LD_PRELOAD": str(amx_machine.model_path)}
    return lambda *words: subprocess.run(
        [path, *words], env=env, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("unasked", "permission"),
        ("palette", "palette"),
        ("reserved", "reserved byte"),
        ("ninth-tile", "reserved byte"),
        ("tall", "too large"),
        ("wide", "too large"),
        ("half-shape", "only one of"),
        ("unshaped", "this tile is not configured"),
        ("part-word", "whole words"),
        ("start-row", "start row"),
        ("rows", "do not fit"),
        ("depth", "do not fit"),
        ("columns", "do not fit"),
        ("twice", "a tile twice"),
        ("unconfigured", "tiles are not configured"),
        ("released", "tiles are not configured"),
        ("other-thread", "tiles are not configured"),
    ],
)
def test_the_model_aborts_where_a_chip_would_fault(program, fault, reason):
    done = program(fault)
    assert done.returncode == -signal.SIGABRT and reason in done.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        pytest.param("3f800000 40404000 4080 40c040a0 40e0", "42640000", id="1+2*5+3*6+4*7"),
        pytest.param("3f800000 3380 0 3f80 0", "3f800000", id="tie-down-to-even"),
        pytest.param("3f800001 3380 0 3f80 0", "3f800002", id="tie-up-to-even"),
        pytest.param("3f800000 33803380 0 3f803f80 0", "3f800001", id="products-join-first"),
        pytest.param("0 0040 0 7e80 0", "00000000", id="subnormal-operand"),
        pytest.param("00400000 0080 0 3f80 0", "00800000", id="subnormal-sum"),
        pytest.param("00c00000 8080 0 3f80 0", "00000000", id="subnormal-result"),
    ],
)
def test_the_model_rounds_as_the_manual_says(program, words, expected):
    assert program("right", *words.split()).stdout.strip() == expected


def test_a_callers_own_configuration_survives_a_kernel(program):
    assert program("after-a-scope").returncode == 0
