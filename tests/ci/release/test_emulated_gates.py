"""The gates that run under qemu and on CANN's simulator stop a wrong wheel.

`docker` here is a script that runs the relay on this machine, where a CPU library is the device.
"""

import shlex
import subprocess
import sys

import pytest

from ci.emulators.cann import relay
from ci.gates import cann_simulator, under_qemu
from ci.gates.cases import all_cases
from prefillkit.ops.runtime.library.cpu import CpuBackend
from tests.ci.release.fakes import library

ASCENDCL = """
#include <stdlib.h>
#include <string.h>
int aclInit() { return 0; }
int aclrtSetDevice() { return 0; }
int aclrtCreateStream() { return 0; }
int aclrtSynchronizeStream() { return 0; }
int aclGetRecentErrMsg() { return 0; }
int aclrtMalloc(void** memory, size_t size) { return posix_memalign(memory, 512, size); }
int aclrtMemcpy(void* to, size_t room, void* from, size_t size) { return !memcpy(to, from, size); }
"""
DOCKER = """
[ "$1" = run ] || exit 0
volume=${{5#--volume=}}
LD_LIBRARY_PATH={folder} exec {python} {relay} {folder}/device.so "${{volume%%:*}}/socket"
"""


@pytest.fixture
def simulate(run_main, tmp_path, program):
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libascendcl.so"]
    subprocess.run(command, input=ASCENDCL, text=True, check=True)
    names = {"folder": str(tmp_path), "python": sys.executable, "relay": relay.__file__}
    program("docker", DOCKER.format(**{k: shlex.quote(v) for k, v in names.items()}))

    def simulate(device):
        (tmp_path / "device.so").write_bytes(device)
        return run_main(cann_simulator, "--image=cann")

    return simulate


def test_the_simulator_passes_kernels_that_work(simulate):
    status, report = simulate(CpuBackend().path.read_bytes())
    assert status == 0 and set(report["evidence"].values()) == {"emulated"}
    assert {result["status"] for result in report["results"]} == {"passed"}


def test_the_simulator_stops_kernels_that_do_nothing(simulate):
    status, report = simulate(library("ascend"))
    assert status == 1 and {result["status"] for result in report["results"]} == {"failed"}


def test_the_simulator_stops_a_library_that_does_not_load(simulate, capfd):
    assert simulate(b"") == (2, False)
    assert "the wheel did not load" in capfd.readouterr().err


def test_qemus_gate_stops_a_wrong_kernel_and_never_claims_hardware(run_main, monkeypatch):
    cases = [case for case in all_cases() if case.name == "norm/rms-bf16-3x31"]
    monkeypatch.setattr(under_qemu, "all_cases", lambda: cases)
    status, report = run_main(under_qemu, "--emulator=qemu")
    assert status == 0 and set(report["evidence"].values()) == {"emulated"}

    launch = CpuBackend.launch

    def wrong(self, entry, args, context):
        args.weight_offset += 0.1
        launch(self, entry, args, context)

    monkeypatch.setattr(CpuBackend, "launch", wrong)
    status, report = run_main(under_qemu, "--emulator=qemu")
    assert status == 1 and report["passed"] is False
