"""The Triton kernels' PTX, launched as on a GPU, through the operators."""

import re
from functools import partial

import pytest
import torch

from ci.emulators.cuda import A100, H100, Mode
from ci.emulators.cuda.triton import AbsentGpu, EmulatedTriton
from ci.gates.accuracy import judge
from ci.gates.cases import all_cases
from ci.gates.cuda import triton as gate
from ci.gates.cuda.triton_cases import triton_cases
from prefillkit.ops import index_topk
from prefillkit.ops.index_topk.cases import Topk
from prefillkit.ops.index_topk.triton import launches as topk_launches
from prefillkit.ops.linear import linear, listed_experts
from prefillkit.ops.linear.cases import Linear
from prefillkit.ops.linear.native import EXPERTS
from prefillkit.ops.linear.samples import random_weight
from prefillkit.ops.runtime.gating.case import BF16
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.runtime.pytorch.entry_point import entry_points
from prefillkit.ops.runtime.pytorch.first_use import cases_for
from prefillkit.ops.runtime.triton.compiler import compiled
from tests.cuda.support import assert_passes, outcome, target_of

CASES = [c for c in all_cases() if c.is_for("triton") and not c.large] + triton_cases()
CASES += [c for entry in entry_points().values() for c in cases_for(entry, "triton", BF16)]
#: Each kernel, and each format on both mma and wgmma. Most cases take a compilation.
EVERY_CHANGE = {
    "linear/fp4-on-bf16/triton/sliced",
    "linear/fp8-on-bf16/triton/64-tokens",
    "linear/every-e4m3-1-bf16",
    "experts/fp4-on-bf16/triton/32-tokens",
    "topk/decode",
    "collapse/bf16",
    "expand/bf16",
}
SLICED = Linear("fp4", BF16, 11, 4640, 48)


def runs():
    assert {case.name for case in CASES} >= EVERY_CHANGE
    for case in CASES:
        for chip in (H100, A100):
            marks = [] if chip is H100 and case.name in EVERY_CHANGE else [pytest.mark.nightly]
            yield pytest.param(case, chip, id=f"{case.name}-sm_{chip.architecture}", marks=marks)


@pytest.mark.parametrize(("case", "chip"), list(runs()))
def test_case(build, case, chip):
    gpu = EmulatedTriton(build, chip)
    result = judge(case, case.prepare(), target_of(gpu))
    assert result.status == "passed", result.detail
    if named := re.search(r"/triton/(\d+)-tokens", case.name):
        tiles = [step[0].arguments["TOKENS"] for step in gpu.steps if step[0].kernel == "multiply"]
        assert tiles[-1] == int(named[1])


def test_queries_go_in_tiles_of_bounded_scratch(build, monkeypatch):
    monkeypatch.setattr(topk_launches, "MOST_RANK_BYTES", 16 << 10)
    gpu = EmulatedTriton(build, H100)
    assert_passes(Topk(), gpu)
    assert [step[0].blocks for step in gpu.steps if step[0].kernel == "select"] == [8, 8, 5]


def test_garbage_ranges_and_nan_stay_in_bounds(build):
    call = Topk().draw()
    call["key_range"][:4] = torch.tensor([[-5, 2**40], [300, 2], [2**33, 2**34], [0, 400]])
    with route_cpu_tensors(EmulatedTriton(build, H100), as_device=True):
        out = index_topk(**call)
    assert (out[1:3] == -1).all()
    # The first and last key are NaN, which ranks highest.
    assert out[[0, 3]][:, [0, -1]].tolist() == [[0, 399]] * 2


def test_a_replayed_call_gets_its_own_tensors(build):
    weight = random_weight("fp4", SLICED.outputs, SLICED.inputs)
    x = SLICED.x()
    with route_cpu_tensors(EmulatedTriton(build, H100), as_device=True):
        results = [linear(x * 2**n, *weight) for n in range(4)]
    assert results[0].any()
    assert all(torch.equal(result, results[0] * 2**n) for n, result in enumerate(results))


def test_what_is_not_declared_or_not_valid_is_refused_before_any_launch():
    x, (weight, scale) = torch.zeros(1, 64, dtype=BF16), random_weight("fp4", 64, 64)
    with route_cpu_tensors(gpu := AbsentGpu(H100)):
        with pytest.raises(ValueError, match="format is float, expected fp8 or fp4"):
            linear(x, x)
        with pytest.raises(ValueError, match="addresses was given"):
            listed_experts(x, torch.zeros(1, 1).long(), x[:, :1], [weight] * 3, [scale] * 3)
        with pytest.raises(ValueError, match="triton backend: weight"):
            linear(x[:, :32], weight, scale)
    assert not gpu.steps


@pytest.mark.parametrize("name", gate.CALLS)
def test_token_counts_share_their_kernels(name):
    found = (gate.steps_of(partial(gate.CALLS[name], n), H100) for n in (8192, 8191, 7001))
    first, *others = ({id(kernel) for _, kernel, _ in steps} for steps in found)
    assert others == [first] * 2


def planted(pattern, replacement):
    def edit(ptx):
        changed, count = re.subn(pattern, replacement, ptx)
        assert count, "the fault was not planted"
        return changed

    return edit


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("0x81c081c0", "0x81c001c0", "times the tolerance"),
        (r"bar\.sync\s+0;", "", "race|uninitialised|not been waited"),
        (r"@%p\d+ (st\.global)", r"\1", "out of bounds|race"),
    ],
)
def test_a_wrong_kernel_fails(build, pattern, replacement, message):
    result = outcome(SLICED, EmulatedTriton(build, H100, edit=planted(pattern, replacement)))
    assert result.status == "failed" and re.search(message, result.detail)


def test_the_experts_first_use_finds_a_fault_that_the_layers_share(build):
    case = next(c for c in cases_for(EXPERTS, "triton", BF16) if c.call["format"] == "fp4")
    gpu = EmulatedTriton(build, H100, edit=lambda ptx: ptx.replace("0x81c081c0", "0x81c001c0"))
    assert "times the tolerance" in judge(case, case.prepare(), target_of(gpu)).detail


def test_overwriting_what_wgmma_still_reads_fails(build):
    gpu = EmulatedTriton(build, H100, edit=planted(r"(wgmma\.wait_group\S+) \d", r"\1 2"))
    result = outcome(Linear("fp8", BF16, 250, 640, 1201), gpu)
    assert result.status == "failed" and "wgmma.wait_group" in result.detail


@pytest.mark.parametrize(("value", "fails"), [("7", False), ("%r0", True)])
def test_only_copies_may_race(build, value, fails):
    gpu = EmulatedTriton(build, H100).gpu
    gpu.load(
        ".entry k() { .reg .b32 %r<1>; .shared .align 4 .b8 word[4];"
        f"mov.u32 %r0, %tid.x; st.shared.u32 [word], {value}; ret; }}"
    )
    if fails:
        with pytest.raises(RuntimeError, match="race"):
            gpu.launch_kernel("k", threads=64)
    else:
        gpu.launch_kernel("k", threads=64)
        assert len(gpu.launches) == 1


def test_the_gate_finds_a_spill():
    (step,) = gate.steps_of(partial(gate.CALLS["FP8 linear"], 1), H100)
    starved = step[0]._replace(registers=32)
    kernel, values = compiled("prefillkit.ops.linear.triton", starved, 90, torch.device("cpu"))
    assert not list(gate.problems_of(step, H100))
    assert "it spills" in next(gate.problems_of((starved, kernel, values), H100))


def test_the_gate_finds_weights_that_are_read_twice(build):
    twice = planted(r"cp\.async\.cg\.shared\.global [^;]*;", r"\g<0>\g<0>")
    gpu = EmulatedTriton(build, H100, Mode.COUNT_TRAFFIC, twice)
    assert gate.one_token_traffic(gpu, "fp8", 128)["L2"] > gate.MOST_TRAFFIC
