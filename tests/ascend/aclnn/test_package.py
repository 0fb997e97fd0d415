"""The package as an engine finds it, the example, leaks, and planted faults."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from ci.emulators.aclnn.build import build_package, run_program
from ci.emulators.aclnn.signatures import SIGNATURES
from ci.environments import ROOT
from prefillkit import ops
from prefillkit.ops.runtime.library.plugins import Plugin

LIBRARY = "op_api/lib/libcust_opapi.so"
EXAMPLE, CHURN = ROOT / "examples/aclnn.cpp", Path(__file__).with_name("churn.cpp")
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def test_the_custom_opp_path_leads_to_the_library(package, tmp_path, monkeypatch):
    shutil.copytree(package / "plugin", tmp_path / "with_operators")
    (tmp_path / "without_operators").mkdir()
    for folder in tmp_path.iterdir():
        (folder / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    found = Plugin("cann91", "with_operators", "0.4.0").custom_opp_path()
    assert sorted(str(path.relative_to(found)) for path in found.rglob("*.*")) == [
        "op_api/include/aclnn_causal_conv1d_qkv.h",
        "op_api/include/aclnn_mega_chunk_gdn.h",
        "op_api/include/aclnn_mega_gdn_prefill_op.h",
        LIBRARY,
    ]
    assert Plugin("cann91", "without_operators", "0.3.0").custom_opp_path() is None


def test_only_the_operators_are_exported(package):
    command = ["nm", "--dynamic", "--defined-only", package / "plugin/opp" / LIBRARY]
    lines = subprocess.check_output(command, text=True).splitlines()
    phases = "", "GetWorkspaceSize"
    exported = {name + phase for name in SIGNATURES for phase in phases}
    assert {line.split()[-1] for line in lines} == exported


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_header_has_xllms_arguments(package, name):
    text = "".join(path.read_text() for path in package.glob("plugin/opp/op_api/include/*.h"))
    (parameters,) = re.findall(rf"{name}GetWorkspaceSize\((.*?)\);", text, re.S)
    names = [parameter.split()[-1] for parameter in parameters.split(",")]
    assert names == [*SIGNATURES[name]._fields, "workspaceSize", "executor"]


def test_the_library_does_not_answer_for_another_of_its_name(npu):
    """Ours is loaded. An engine that then asks for xllm-ops' by name must not be handed ours."""
    with pytest.raises(OSError, match="cannot open shared object file"):
        ctypes.CDLL("libcust_opapi.so")


def check_example(done):
    def values(period, *shape):
        return (torch.arange(torch.Size(shape).numel()) * 37 % period / 64).view(shape).double()

    starts = torch.tensor([0, 5, 75])
    qkv = ops.reference.causal_conv1d_qkv(
        values(101, 1, 75, 384),
        values(53, 4, 384).T,
        **dict.fromkeys(("q_dim", "k_dim", "v_dim"), 128),
        cu_seqlens=starts,
        conv_states=values(29, 4, 3, 384).mT,
        cache_indices=[3, 1],
        has_initial_state=[False, True],
    )
    gates = torch.full((1, 75, 1), -0.125), values(61, 1, 75, 1)
    out, _ = ops.reference.chunk_gated_delta_rule(*qkv, *gates, scale=1.0, cu_seqlens=starts)

    assert done.returncode == 0, done.stderr
    printed = re.findall(r"token (\d+): (.*)", done.stdout)
    assert len(printed) == 3
    for token, numbers in printed:
        expected = out[0, int(token), 0, :4].tolist()
        assert list(map(float, numbers.split())) == pytest.approx(expected, rel=2e-2)


def test_the_example(package):
    check_example(run_program(package, "aclnn"))


@pytest.mark.nightly
def test_nothing_leaks():
    package = build_package("sanitized", flags=SANITIZERS, programs=[EXAMPLE, CHURN])
    for program in ("aclnn", "churn"):
        done = run_program(package, program)
        assert (done.returncode, done.stderr) == (0, "")


#: By its switch: a file, a place in it, the expression there, and a wrong one.
FAULTS = {
    "LOSE_SIZES": ("tensor.cpp", "owned({})", "values", "nullptr"),
    "KEEP_CALLS": ("executor.cpp", "move({})", "pending_.extract(found).mapped()", "found->second"),
    "DROP_OFFSET": ("tensor.cpp", "(name, {}, dtype.bytes)", "offset", "0"),
    "PLAIN_COPY": (
        "int_arrays.cpp",
        "{}, stream",
        "ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE",
        "ACL_MEMCPY_HOST_TO_DEVICE",
    ),
}


@pytest.mark.nightly
def test_planted_faults_are_caught(tmp_path):
    altered = shutil.copytree(ROOT / "ops", tmp_path / "ops")
    for switch, (file, place, right, wrong) in FAULTS.items():
        path = altered / "runtime/aclnn" / file
        before, after = path.read_text().split(place.format(right))
        path.write_text(before + place.format(f'getenv("{switch}") ? {wrong} : {right}') + after)
    package = build_package("faulty", ops=altered, flags=SANITIZERS, programs=[EXAMPLE, CHURN])
    assert run_program(package, "churn").returncode == 0
    check_example(run_program(package, "aclnn"))

    for switch, report in (
        ("LOSE_SIZES", "LeakSanitizer: detected memory leaks"),
        ("KEEP_CALLS", "the heap grew"),
        ("PLAIN_COPY", "copying the int arrays failed"),
    ):
        done = run_program(package, "churn", **{switch: "1"})
        assert done.returncode != 0 and report in done.stderr, done.stderr
    done = run_program(package, "aclnn", DROP_OFFSET="1")
    assert done.returncode == 0
    with pytest.raises(AssertionError):
        check_example(done)
