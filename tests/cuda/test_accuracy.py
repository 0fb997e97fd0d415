"""The shipped PTX, launched by the real host code, through the public functions."""

import re
from functools import cache

import pytest

from ci.emulators.cuda import A100, H100, L4, EmulatedGpu
from ci.gates.accuracy import judge
from ci.gates.cases import all_cases
from ci.gates.cuda.cases import ATTENTION, NORMS, SPLIT, cuda_cases
from ci.gates.cuda.machine_code import kernel_name
from tests.cuda.support import assert_passes, kernels_run, target_of

QUICK = [case for case in all_cases() if not case.large]
CASES = [case for case in QUICK if case.is_for("cuda")] + cuda_cases()


@cache
def kernels_that_differ(build):
    """Between the two PTX targets."""
    old, new = (
        {re.sub(r"\.target sm_\d+", "", entry) for entry in build.ptx(target).split(".entry ")[1:]}
        for target in (80, 89)
    )
    return {kernel_name(entry.split("(")[0]) for entry in old ^ new}


def sampled(cases):
    """The matrix differs only in size, and gradients come from plain torch: a few of each do."""
    for place, case in enumerate(cases):
        waits = re.search("/matrix/|^gradients/", case.name) and place % 11
        yield pytest.param(case, id=case.name, marks=[pytest.mark.nightly] if waits else [])


@pytest.mark.parametrize("case", list(sampled(CASES)))
def test_case(build, case):
    trial = case.prepare()
    for chip in (H100, A100):
        gpu = EmulatedGpu(build, chip)
        result = judge(case, trial, target_of(gpu))
        assert result.status == "passed", f"sm_{chip.architecture}: {result.detail}"
        if (name := case.name.partition("/cuda/")[2]) in ATTENTION | NORMS:
            assert kernels_run(gpu)[-1] == name.partition("-")[0]
        if not kernels_that_differ(build).intersection(kernels_run(gpu)):
            break


def test_what_is_not_declared_is_refused_before_any_launch(gpu):
    for case in {(c.operator, *c.call.values()): c for c in QUICK if not c.is_for("cuda")}.values():
        result = judge(case, case.prepare(), target_of(gpu))
        assert (result.status, gpu.launches) == ("refused", [])
        assert re.search(
            "expected (bfloat16 or|silu)|multiples of 8|no cuda kernel|no read_", result.detail
        )


def test_each_ptx_target_has_its_own_fp8_conversion(build):
    assert {"quantise", "quantise_any"} <= kernels_that_differ(build)
    assert "e4m3x2" not in build.ptx(80)
    assert "e4m3x2" in build.ptx(89)


@pytest.mark.parametrize("name", SPLIT)
def test_few_heads_are_split_on_the_chip_with_the_least_shared_memory(build, name):
    gpu = EmulatedGpu(build, L4)
    assert_passes(SPLIT[name], gpu)
    assert kernels_run(gpu) == ["prepare", "summarise", "link", "scan"]
