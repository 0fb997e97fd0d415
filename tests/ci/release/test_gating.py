"""Which torch and which emulator each wheel is gated with, and what evidence that gives."""

import subprocess
from types import SimpleNamespace

import pytest
import torch

from ci.build.wheel import Wheel
from ci.gates import install
from ci.gates.cann_simulator import few_cases
from ci.gates.cases import Mismatch, all_cases
from ci.gates.evidence import HARDWARE_GATES, gated
from ci.gates.report import read_report
from ci.gates.under_qemu import affordable_cases
from ci.release.gating import by_torch
from ci.steps import ReleaseError
from ci.variants import all_machines, all_variants, supported_ends, variant_named
from tests.ci.release.fakes import report


def rooms(folder, machine, end):
    names = ("cpu", "cu12", "cu13")
    wheels = [Wheel.named(folder, variant_named(name), "1", machine) for name in names]
    groups = by_torch(wheels, end).items()
    return {" ".join(torch): [wheel.variant.name for wheel in group] for torch, group in groups}


def test_each_cuda_wheel_gets_a_torch_for_its_cuda(tmp_path):
    oldest, newest = supported_ends()
    assert rooms(tmp_path, "x86_64", oldest) == {
        "torch==2.10.0": ["cpu", "cu12"],
        "torch==2.11.0": ["cu13"],
    }
    assert rooms(tmp_path, "aarch64", newest) == {
        "torch": ["cpu", "cu13"],
        "torch==2.10.0 --torch-backend=cu128": ["cu12"],
    }


@pytest.mark.parametrize("cuda", ["13.0", None])
def test_the_install_gate_fails_beside_a_torch_for_another_cuda(tmp_path, monkeypatch, cuda):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    options = SimpleNamespace(wheel=tmp_path / "prefillkit_cu12-1.whl", own_torch=True)
    with pytest.raises(Mismatch, match=f"is for CUDA {cuda}, not cu12"):
        install._checks(options, None)["torch"]()


@pytest.mark.parametrize(
    ("name", "extra", "evidence"),
    [
        ("cpu", (), "hardware"),
        ("cpu", ("emulated",), "hardware"),
        ("cu13", (), "emulated"),
        ("cu13", HARDWARE_GATES, "hardware"),
        ("cann91", (), "none"),
        ("cann91", ("emulated",), "emulated"),
    ],
)
def test_evidence_is_what_the_reports_show_unless_one_failed(gated_wheel, name, extra, evidence):
    wheel = gated_wheel(name)
    for gate in extra:
        report(wheel, gate)
    assert gated(wheel).evidence == evidence
    for gate in ("emulated", "accuracy"):
        report(wheel, gate, passed=False)
        with pytest.raises(ReleaseError, match=f"failed the {gate} gate"):
            gated(wheel)


@pytest.mark.parametrize("elsewhere", [{"cuda": "emulated"}, {"cpu:avx2": "hardware"}, {}])
def test_a_report_from_other_hardware_is_no_evidence(gated_wheel, elsewhere):
    wheel = gated_wheel("cu13", hardware=True)
    report(wheel, "accuracy", evidence=elsewhere)
    with pytest.raises(ReleaseError, match="expected cuda hardware"):
        gated(wheel)


def test_a_core_that_ran_only_under_qemu_has_no_evidence_from_hardware(gated_wheel):
    core = gated_wheel("cpu")
    for gate in HARDWARE_GATES:
        core.report(gate).unlink()
    with pytest.raises(ReleaseError, match="has no accuracy report"):
        gated(core)
    report(core, "emulated", emulator="qemu")
    assert gated(core).evidence == "emulated"
    assert read_report(core.report("emulated"))["environment"]["emulator"] == "qemu"


def test_no_operator_is_too_dear_for_the_slow_emulators():
    assert {case.operator for case in affordable_cases()} == {c.operator for c in all_cases()}
    on_ascend = {"causal_conv1d_qkv", "chunk_gated_delta_rule", "gated_delta_rule_update"}
    assert {case.operator for case in few_cases()} == {*on_ascend, "gated_norm"}


@pytest.mark.nightly
@pytest.mark.parametrize("machine", all_machines())
@pytest.mark.parametrize("name", [name for name, each in all_variants().items() if each.requires])
def test_an_extra_resolves_from_pypi_alone(name, machine):
    platform = ("--python-version=3.11", f"--python-platform={machine}-manylinux_2_28")
    requirements = "\n".join(["torch>=2.10", *variant_named(name).requires])
    command = ["uv", "pip", "compile", "--quiet", *platform, "-"]
    subprocess.run(command, input=requirements, text=True, check=True)
