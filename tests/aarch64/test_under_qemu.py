"""The cross-built aarch64 library on the shared cases. `ci/nox -s aarch64` builds it."""

import shlex
from contextlib import ExitStack

import pytest
import torch

from ci.emulators.cpu.relayed import relayed
from ci.gates.accuracy import run_cases
from ci.gates.cases import all_cases
from ci.gates.targets import Target

#: Its operator has flags, in which to plant a fault.
CONVOLUTION = [case for case in all_cases() if case.name == "conv/bf16-to-bf16"]


def affordable(case):
    # The relay copies a tensor's whole extent, which is 4 GiB in the far layouts.
    limit = 30_000 if "matrix" in case.name else 60_000 if "delta" in case.operator else 5_000_000
    return not case.large and "-far" not in case.name and case.cost <= limit


@pytest.fixture(scope="module")
def command(pytestconfig):
    return shlex.split(pytestconfig.getoption("relay"))


@pytest.fixture(scope="module")
def targets(command):
    with ExitStack() as stack:
        yield [
            Target(
                f"cpu:{isa}",
                stack.enter_context(relayed(command, isa)),
                torch.device("cpu"),
                "emulated",
            )
            for isa in ("neon", "portable")
        ]


@pytest.mark.parametrize(
    "case", [c for c in all_cases() if affordable(c)], ids=lambda case: case.name
)
def test_case(case, targets):
    results = list(run_cases([case], targets))
    assert [result.status for result in results] == ["passed", "passed"], results


def test_an_error_comes_back_from_the_arm_library(command):
    with relayed(command, "avx2") as backend:
        (result,) = run_cases(CONVOLUTION, [Target("cpu:avx2", backend, torch.device("cpu"))])
    assert result.status == "failed" and "neon portable" in result.detail


def test_a_wrong_result_is_caught(command, monkeypatch):
    with relayed(command, "neon") as backend:
        run = backend.run
        monkeypatch.setattr(
            backend, "run", lambda e, args, d: (setattr(args, "flags", 1), run(e, args, d))
        )
        (result,) = run_cases(CONVOLUTION, [Target("cpu:neon", backend, torch.device("cpu"))])
    assert result.status == "failed" and "times the tolerance" in result.detail
