"""The GPU command and its build, with fakes of nvcc, compute-sanitizer and the GPU."""

import os
import re
import shutil
import subprocess
import sys
import time
import zipfile

import pytest
import torch

from ci.build import nvcc_alone
from ci.environments import ROOT
from ci.gates.cuda import hardware
from ci.gates.report import read_report
from ci.gpu import bundle
from prefillkit._self_test import try_operators
from prefillkit.models.versions import NEWEST_TESTED
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import route_cpu_tensors

NVCC = """#!/bin/sh
[ "$1" = --version ] && echo "tools, release ${RELEASE:-13.0}, V1" && exit
echo "$@" >> "$0.log"
for last; do :; done
echo > "$last"
exit ${NVCC_STATUS:-0}
"""
SANITIZER = """#!/bin/sh
echo "$@" > "$0.log"
shift 8
"$@"
exit $SANITIZER_STATUS
"""
TORCH = """import os
import re
class version: cuda = "13.0"
class cuda:
    is_available = lambda: os.environ["GPU"] != "none"
    get_device_capability = lambda: os.environ["GPU"].split(".")
"""
WORKER = """import json, sys
from ci.gpu.tasks import Orders, Task, serve
task = Task("a", "a", lambda: {"status": "passed"})
serve([task], Orders(**json.loads(sys.argv[2])), print)
"""


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A folder with the tools of a machine that has an H100."""
    for name, text in {"nvcc": NVCC, "compute-sanitizer": SANITIZER, "torch.py": TORCH}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    settings = {"PYTHONPATH": tmp_path, "PATH": tmp_path, "CUDA_HOME": tmp_path, "GPU": "9.0"}
    for name, value in (settings | {"SANITIZER_STATUS": 0}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(hardware, "_FOLDER", tmp_path / "gpu")
    monkeypatch.setattr(hardware, "_WORKER", (sys.executable, "-c", WORKER))
    return tmp_path


def commands(machine):
    """Those that nvcc has had since the last look."""
    (log := machine / "nvcc.log").touch()
    lines = log.read_text().splitlines()
    log.unlink()
    return lines


def test_every_step_leaves_a_report_of_the_plugin_that_torch_asks_for(machine):
    assert hardware.main([]) == 0
    reports = {path.stem: read_report(path) for path in (machine / "gpu/reports").iterdir()}
    assert set(reports) == set(hardware.STEPS) and all(r["passed"] for r in reports.values())
    assert (machine / "gpu/site/prefillkit_cu13/libprefillkit_cuda.so").exists()
    assert (machine / "gpu/site/prefillkit/ops/runtime/libprefillkit_cpu.so").exists()


@pytest.mark.parametrize(
    ("gpu", "code"), [("8.6", "compute_80,code=sm_80"), ("12.1", "compute_89,code=sm_120")]
)
def test_the_build_is_what_ships_for_the_gpu_at_hand_and_happens_once(
    machine, monkeypatch, gpu, code
):
    monkeypatch.setenv("GPU", gpu)
    assert hardware.main(["--step=first"]) == 0
    compiles = [line for line in commands(machine) if 'NAME="cuda"' in line]
    assert len(compiles) == 1 + len(list(ROOT.glob("ops/*/cuda/*.cu")))
    assert all(f"{code} -lineinfo" in line and line.count("-gencode") == 1 for line in compiles)
    assert hardware.main(["--step=graphs"]) == 0
    assert not commands(machine)


def test_only_what_a_change_reaches_is_built_again(machine, monkeypatch):
    ops = shutil.copytree(ROOT / "ops", machine / "ops")

    def built(architecture=90):
        nvcc, folder = str(machine / "nvcc"), machine / "objects"
        nvcc_alone.compile_library(nvcc, ops, architecture, folder, time.time() + 300)
        return len(commands(machine))

    everything = built()
    for file, expected in [
        ("gated_norm/cuda/norm.cu", 2),
        ("gated_norm/validate.h", 2),
        ("gated_delta/cuda/scan.cuh", 3),
        ("runtime/exports.map", 1),
        ("runtime/cuda/nvcc.flags", everything),
        ("runtime/cuda/memory.cuh", everything - 1),
    ]:
        (ops / file).touch()
        assert built() == 0
        (ops / file).write_text((ops / file).read_text() + "\n")
        assert built() == expected, file
    assert built(100) == everything
    monkeypatch.setenv("RELEASE", "13.1")
    assert built(100) == everything == len(list((machine / "objects").iterdir()))


def test_a_failed_build_leaves_no_object_and_no_earlier_pass(machine, monkeypatch, capsys):
    assert hardware.main(["--step=first"]) == 0
    monkeypatch.setenv("GPU", "8.0")
    monkeypatch.setenv("NVCC_STATUS", "1")
    for _ in range(2):
        with pytest.raises(SystemExit, match="2"):
            hardware.main(["--step=first"])
    assert "returned non-zero exit status 1" in capsys.readouterr().err
    assert not list((machine / "gpu/reports").iterdir())


@pytest.mark.parametrize("status", [0, 1])
def test_the_sanitizers_status_is_the_steps(machine, monkeypatch, status):
    monkeypatch.setenv("SANITIZER_STATUS", str(status))
    assert hardware.main(["--step=racecheck", f"--reports={machine / 'out'}"]) == status
    assert read_report(machine / "out/racecheck.json")["passed"] == (not status)
    assert (machine / "compute-sanitizer.log").read_text().startswith("--tool racecheck")


@pytest.mark.parametrize("essential", [False, True])
def test_a_step_without_an_essential_task_is_not_a_pass(machine, monkeypatch, essential):
    skip = f'Task("b", "b", lambda: skipped("no", is_essential={essential}))'
    worker = WORKER.replace("serve\n", "serve, skipped\n").replace("[task]", f"[task, {skip}]")
    monkeypatch.setattr(hardware, "_WORKER", (sys.executable, "-c", worker))
    assert hardware.main(["--step=training"]) == essential


def test_a_missing_sanitizer_is_not_a_pass(machine, capsys):
    (machine / "compute-sanitizer").unlink()
    assert hardware.main(["--step=memcheck", "--step=graphs"]) == 1
    assert "memcheck   NOT RUN: compute-sanitizer is not" in capsys.readouterr().out
    assert read_report(machine / "gpu/reports/graphs.json")["passed"]


@pytest.mark.parametrize(
    ("setting", "argument", "message"),
    [
        (("RELEASE", "12.6"), "--step=first", "is from CUDA 12.6; put 12.8 or later"),
        (("GPU", "none"), "--step=first", "torch sees no GPU"),
        (("GPU", "7.5"), "--step=first", "the GPU is sm_75, expected sm_80"),
        (("GPU", "9.0"), "--timeout=0", "--timeout is 0"),
        (("GPU", "9.0"), "--wheels=nowhere", "nowhere/bundle.txt"),
        (("GPU", "9.0"), f"--reports={__file__}", "cannot write the report"),
    ],
)
def test_a_refusal_comes_before_any_work(machine, monkeypatch, capsys, setting, argument, message):
    monkeypatch.setenv(*setting)
    with pytest.raises(SystemExit, match="2"):
        hardware.main([argument])
    assert message in capsys.readouterr().err and not commands(machine)


def publish(index, name, version, *needs):
    info, tag = f"{name}-{version}.dist-info", "py3-none-any"
    requires = "".join(f"Requires-Dist: {need}\n" for need in needs)
    with zipfile.ZipFile(index / f"{name}-{version}-{tag}.whl", "w") as wheel:
        wheel.writestr(f"carried_{name}.py", "")
        wheel.writestr(
            f"{info}/METADATA",
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        )
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.mark.nightly
def test_a_bundle_is_gathered_whole_or_not_at_all_and_the_steps_import_from_it(
    machine, monkeypatch
):
    (index := machine / "index").mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    for version in (f"{NEWEST_TESTED}.1", "99.0"):
        publish(index, "transformers", version, "numpy", "tokenizers")
    publish(index, "tokenizers", "1")
    publish(index, "numpy", "1")
    publish(index, "fla_core", "1")
    folder, kept = machine / "wheels", {f"transformers-{NEWEST_TESTED}.1", "tokenizers-1"}

    def held():
        return {wheel.name.partition("-py3")[0] for wheel in folder.glob("*.whl")}

    assert bundle.main([str(folder)]) == 0 and held() == {*kept, "fla_core-1"}
    (index / "fla_core-1-py3-none-any.whl").unlink()
    with pytest.raises(SystemExit, match="2"):
        bundle.main([str(folder)])
    assert held() == {*kept, "fla_core-1"}
    publish(index, "fla_core", "2")
    publish(folder, "mine", "1")
    assert bundle.main([str(folder)]) == 0 and held() == {*kept, "fla_core-2", "mine-1"}

    worker = (sys.executable, "-c", f"import carried_tokenizers\n{WORKER}")
    monkeypatch.setattr(hardware, "_WORKER", worker)
    assert hardware.main(["--step=model", f"--wheels={folder}"]) == 0
    assert hardware.main(["--step=model"]) == 1


def test_the_sanitizers_filter_takes_every_kernel(build):
    entries = [entry.split("(")[0] for entry in build.ptx(90).split(".entry ")[1:]]
    assert entries and all("2pk4cuda" in entry for entry in entries)


def planned_in(site, toolkit):
    """Plans each step with nothing installed but torch, and gives the files that would run."""
    program = f"""
import sys, torch
sys.modules.update(dict.fromkeys(["rich", "nox", "pytest", "rattler", "tomllib", "tomli"]))
sys.modules.update(dict.fromkeys(["transformers", "safetensors", "fla"]))
sys.meta_path = [f for f in sys.meta_path if "ScikitBuild" not in type(f).__name__]
torch.version.cuda = "{toolkit}"
import prefillkit, _prefillkit_vllm
from ci.gates.cuda import hardware
from ci.gpu import on_gpu
(target,) = on_gpu.targets_named("cuda")
assert all(on_gpu.tasks_of(step, target) for step in hardware.STEPS)
print(prefillkit.__file__, target.backend.path, _prefillkit_vllm.__file__)
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)


def test_the_steps_need_nothing_installed_but_torch(build, tmp_path):
    nvcc_alone.lay_out(ROOT, tmp_path, build.library, CpuBackend().path, build.variant.name)
    paths = planned_in(tmp_path, build.variant.toolkit).split()
    assert [path.startswith(str(tmp_path)) for path in paths] == [True] * 3


@pytest.mark.nightly
def test_the_real_nvcc_builds_the_wheels_machine_code(build, tmp_path):
    nvcc, until = str(build.toolkit / "bin/nvcc"), time.time() + 1800
    library = nvcc_alone.compile_library(nvcc, ROOT / "ops", 90, tmp_path / "objects", until)
    cpu_library = nvcc_alone.compile_cpu_library(nvcc, ROOT / "ops", tmp_path / "cpu", until)
    portable = CpuBackend(path=cpu_library)
    assert portable.isas() == ["portable"]
    with route_cpu_tensors(portable):
        assert not any(problem for _, problem in try_operators(torch.device("cpu")))
    nvcc_alone.lay_out(ROOT, tmp_path / "site", library, cpu_library, build.variant.name)
    assert str(tmp_path) in planned_in(tmp_path / "site", build.variant.toolkit).split()[1]
    tools = {"PATH": str(build.toolkit / "bin")}
    dump = [build.toolkit / "bin/cuobjdump", "-sass", "-arch=sm_90"]
    ours, shipped = (
        sorted(re.findall(rb"/\* 0x\w+ \*/", subprocess.check_output([*dump, path], env=tools)))
        for path in (library, build.library)
    )
    assert ours and ours == shipped
