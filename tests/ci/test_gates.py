"""The accuracy and speed gates stop a wrong kernel and a slow one, and their reports hold."""

import ctypes
import json
import os
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import prefillkit
from ci.gates import accuracy, command, report, speed
from ci.gates.floors import Floor, Floors, FloorsFile
from ci.gates.targets import Target, workloads_for
from prefillkit.bench import shapes
from prefillkit.bench.shapes import Use
from prefillkit.ops.conv1d_qkv.workloads import Convolution
from prefillkit.ops.gated_norm.workloads import Norm
from prefillkit.ops.runtime.gating.uses import shape
from prefillkit.ops.runtime.gating.workload import matmul_limit
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from tests.ops.inputs import Altering


@pytest.fixture
def plant(monkeypatch):
    def plant(fault):
        target = Target("cpu:portable", Altering(fault), torch.device("cpu"))
        monkeypatch.setattr(command, "targets_named", lambda _: [target])
        return target.backend

    return plant


def absent(tensor):
    ctypes.memset(ctypes.addressof(tensor), 0, ctypes.sizeof(tensor))


FAULTS = {
    "conv/bf16-to-fp16": lambda args: absent(args.bias),
    "conv/history-last": lambda args: setattr(args, "all_have_state", 0),
    "conv/verify": lambda args: absent(args.num_accepted_tokens),
    "chunk/bf16-slow": lambda args: setattr(args, "scale", args.scale * 1.01),
    "chunk/v-first": lambda args: absent(args.initial_state),
    "chunk/padding-slot-0": lambda args: setattr(args, "pad_slot_id", -1),
    "update/verify-fp32-pool-k-first": lambda args: absent(args.num_accepted_tokens),
    "quant/normal": lambda args: setattr(args, "pow_2_scales", 1),
    "norm/bf16-faint": lambda args: setattr(args, "eps", 1.1e-6),
    "norm/rms-bf16-3x31": lambda args: setattr(args, "weight_offset", 0.99),
    "norm/gated-fp32-701x128": lambda args: absent(args.gate),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_wrong_kernel_is_stopped(case, plant, tmp_path, capsys):
    arguments = ["--only", case, "--report", str(tmp_path / "report.json")]
    assert accuracy.main(arguments) == 0
    plant(FAULTS[case])
    assert accuracy.main(arguments) == 1
    assert f"FAILED {case}" in capsys.readouterr().out
    assert report.read_report(tmp_path / "report.json")["passed"] is False


@pytest.mark.parametrize(("backend", "flags"), [("cpu", 8), ("cuda", 8), ("ascend", 3)])
def test_a_backend_must_take_just_what_is_declared(backend, flags, plant):
    plant(lambda args: setattr(args, "flags", flags)).name = backend
    assert accuracy.main(["--only", "conv/fp32-to-fp32"]) == 1


@pytest.mark.parametrize(
    "arguments", [["--only", "nothing"], ["--backend", "tpu"], ["--backend", "cpu:x"]]
)
def test_a_gate_that_cannot_run_leaves_no_old_pass(arguments, tmp_path):
    stale = tmp_path / "report.json"
    stale.write_text("{}")
    assert accuracy.main([*arguments, "--report", str(stale)]) == 2
    assert not stale.exists()


@pytest.mark.parametrize(
    "flag",
    [
        "--report={folder}",
        "--report={folder}/pipe",
        "--report={folder}/pipe/report.json",
        "--report={folder}/" + "n" * 253,
        "--floors={folder}/huge.toml",
        "--wheel=",
        "--backend=cpu:avx" + "9" * 20,
    ],
    ids=lambda flag: flag[:30],
)
def test_an_absurd_flag_is_refused_in_a_line_before_any_work(flag, tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge.toml").open("w") as sparse:
        sparse.truncate(1 << 40)
    assert speed.main([flag.format(folder=tmp_path)]) == 2
    printed = capsys.readouterr()
    assert not printed.out and printed.err.startswith("error: ") and printed.err.count("\n") == 1
    assert (tmp_path / "pipe").is_fifo()


@pytest.fixture
def clock(monkeypatch):
    """Every timed turn takes 10 ms, plus what a planted fault adds, so nothing here is timed."""
    now = [0.0]

    def read():
        now[0] += 0.01
        return now[0]

    monkeypatch.setattr(time, "perf_counter", read)
    for name in shapes.names_for(Use.TIMED):
        monkeypatch.setitem(shapes.SHAPES, name, replace(shapes.SHAPES[name], use=Use.GPU))
    small = shape(Use.TIMED, Convolution, [9], 1, 1)
    monkeypatch.setitem(shapes.SHAPES, "conv/small", small)
    return now


def test_a_slow_kernel_is_stopped(clock, plant, tmp_path):
    arguments = ["--only", "conv/small", "--report", str(tmp_path / "report.json")]
    assert speed.main(arguments) == 0
    plant(lambda _: clock.__setitem__(0, clock[0] + 1))
    assert speed.main(arguments) == 1
    (result,) = report.read_report(tmp_path / "report.json")["results"]
    assert result["share_of_limit"] == pytest.approx(0.01 / 1.01)


@pytest.mark.parametrize("name", shapes.names_for(Use.TINY))
@pytest.mark.parametrize(("times_add", "status"), [(14, 0), (16, 1)])
def test_a_slow_call_is_stopped(name, times_add, status, clock, plant, tmp_path):
    plant(lambda _: clock.__setitem__(0, clock[0] + 0.01 * (times_add - 1)))
    assert speed.main(["--only", name, "--report", str(tmp_path / "report.json")]) == status
    written = report.read_report(tmp_path / "report.json")
    assert [call["times_add"] for call in written["calls"]] == pytest.approx([times_add])
    assert written["complete"] is False


def test_every_operator_has_cases_a_headline_and_a_tiny_call():
    operators = sorted({case.operator for case in accuracy.all_cases()})
    # A decode step has no backward pass.
    forward = [name for name in operators if not name.endswith("_backward")]
    for use, expected in ((Use.HEADLINE, operators), (Use.TINY, forward)):
        assert sorted(shapes.SHAPES[n].kind.operator for n in shapes.names_for(use)) == expected


CPU_ONLY = {"packed", "collapse", "expand", "rope", "pool", "linear", "topk"}
CPU_ONLY |= {"attention", "experts", "round"}
CPU_ONLY |= {"attention_backward", "delta_backward", "conv_backward", "norm_backward"}


@pytest.mark.parametrize(
    ("backend", "lacking"),
    [("cpu", set()), ("cuda", CPU_ONLY), ("ascend", {*CPU_ONLY, "quant", "sparse"})],
)
def test_a_backend_is_timed_on_the_operators_that_it_has(backend, lacking):
    left_out = set(shapes.names_for(Use.TIMED)) - set(workloads_for(backend, Use.TIMED))
    assert {name.partition("/")[0] for name in left_out} == lacking


@pytest.mark.parametrize(
    ("version", "entry", "status", "gated"),
    [(1, "", 0, ["conv"]), (1, "norm = 9", 1, ["conv", "norm"]), (2, "", 1, ["conv", "norm"])],
)
def test_floors_need_not_know_a_later_operator(
    version, entry, status, gated, clock, monkeypatch, tmp_path
):
    monkeypatch.setitem(shapes.SHAPES, "norm/small", shape(Use.TIMED, Norm, 2, 8))
    floors, path = tmp_path / "floors.toml", tmp_path / "report.json"
    floors.write_text(f'version = {version}\n["cpu:portable"]\nconv = 0.1\n{entry}')
    assert (
        speed.main([f"--floors={floors}", "--backend=cpu:portable", f"--report={path}"]) == status
    )
    written = report.read_report(path)
    assert [result["workload"] for result in written["results"]] == [f"{n}/small" for n in gated]
    assert written["complete"] and bool(written["calls"]) == (version == 2)


def test_plain_torch_is_timed_once_for_all_levels_and_attempts(clock, monkeypatch, tmp_path):
    def wait(seconds):
        clock[0] += seconds

    plain_calls, cpu = [], torch.device("cpu")
    slow = [Target("cpu:portable", Altering(lambda _, s=s: wait(s)), cpu) for s in (0.99, 1.99)]
    monkeypatch.setattr(command, "targets_named", lambda _: slow)
    monkeypatch.setattr(Convolution, "plain", lambda _: plain_calls.append(wait(7.99)))
    assert speed.main(["--report", str(tmp_path / "report.json")]) == 1
    results = report.read_report(tmp_path / "report.json")["results"]
    assert [result["speedup"] for result in results] == pytest.approx([8, 4])
    # To warm up, to choose the repeats, and for three rounds.
    assert len(plain_calls) == 5


def test_a_missing_floor_fails(clock, tmp_path, capsys):
    floors = tmp_path / "floors.toml"
    floors.write_text('version = 1\n["cpu:portable"]\ndelta = 0.1\n')
    assert speed.main(["--floors", str(floors), "--backend", "cpu:portable"]) == 1
    assert "missing" in capsys.readouterr().out


def test_a_targets_own_floor_comes_before_a_borrowed_one(tmp_path):
    path = tmp_path / "floors.toml"
    path.write_text('version = 1\n[a]\nconv = 0.1\ndelta = 0.2\n[b]\nsame_as = "a"\nconv = 0.5')
    assert FloorsFile(path).find("b", "conv/any") == Floor(0.5, "b")
    assert FloorsFile(path).find("b", "delta/any") == Floor(0.2, "a")


@pytest.mark.parametrize("entry", ['quant = "5%"', "cnov = 0.5", 'same_as = "cpu"'])
def test_a_slip_in_a_floor_that_is_not_used_is_a_warning(entry, tmp_path, capsys):
    path = tmp_path / "floors.toml"
    path.write_text(f"version = 1\n[a]\nconv = 0.1\n{entry}")
    assert FloorsFile(path).find("a", "conv/any") == Floor(0.1, "a")
    assert f"warning: {path}: a.{entry.split()[0]} is" in capsys.readouterr().err


BAD_ENTRIES = ("conv = 0", "conv = nan", 'conv = "5%"', "conv = true", "conv = 1" + "0" * 400)


@pytest.mark.parametrize(
    "text",
    [
        "version = 4",
        "version = [1]",
        "a = " + "[" * 5000,
        "version = 1\ncuda = 1",
        "[",
        *(f"version = 1\n[cuda]\n{entry}" for entry in BAD_ENTRIES),
    ],
    ids=lambda text: text[:40],
)
def test_bad_floors_are_refused(text, tmp_path):
    (tmp_path / "floors.toml").write_text(text)
    with pytest.raises(report.GateError, match=r"floors\.toml"):
        FloorsFile(tmp_path / "floors.toml").find("cuda", "conv/any")


def test_every_level_has_its_floors_or_is_labelled():
    for isa in {*CpuBackend().isas(runnable=False), "neon"}:
        for name in shapes.names_for(Use.TIMED):
            assert Floors().find(f"cpu:{isa}", name).source in (f"cpu:{isa}", "cpu:portable")


def test_a_matmul_limit_has_the_arithmetic_of_the_kernel_at_its_level():
    best, cpu = CpuBackend().isas()[0], torch.device("cpu")
    for isa in {best, "portable"}:
        with route_cpu_tensors(CpuBackend(isa)):
            assert matmul_limit(1, cpu).name == "fp32 matmul"
            expected = "bf16 matmul" if "bf16" in isa or "amx" in isa else "fp32 matmul"
            assert matmul_limit(1, cpu, bf16_dots=True).name == expected


def test_a_report_of_a_later_format_is_refused(tmp_path):
    path = tmp_path / "report.json"
    path.write_text(json.dumps({"format": report.FORMAT, "version": 2}))
    with pytest.raises(report.GateError, match="format version 2"):
        report.read_report(path)


def test_a_wheel_that_is_not_the_installed_one_is_refused(tmp_path, monkeypatch):
    site = report.metadata.distribution("prefillkit").locate_file("")
    monkeypatch.setattr(prefillkit, "__file__", str(site / "prefillkit" / "__init__.py"))
    wheel, library = tmp_path / "prefillkit-0-py3-none-any.whl", CpuBackend().path
    name = str(Path(library).relative_to(site))
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.write(library, name)
    report.require_installed(wheel)
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(name, b"other")
    with pytest.raises(report.GateError, match="is not the one in"):
        report.require_installed(wheel)
