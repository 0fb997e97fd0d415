"""On both routes: the shared accuracy cases, through the public functions and the real tiling."""

import re
import zlib

import pytest
import torch

from ci.emulators.ascend import EmulatedNpu
from ci.gates.accuracy import judge
from ci.gates.cases import all_cases
from ci.gates.targets import Target
from prefillkit.ops.conv1d_qkv.cases import Conv
from prefillkit.ops.gated_delta.cases import Delta
from prefillkit.ops.gated_norm.cases import Norm
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.runtime.pytorch import first_use
from prefillkit.ops.runtime.pytorch.entry_point import entry_points

#: One core, an odd few, and the two sizes that A2 and A3 come in.
BLOCK_COUNTS = (1, 3, 20, 24)
AFFORDABLE = [case for case in all_cases() if not case.large]
CHEAPEST_GRADIENTS = {
    case.operator: case
    for case in sorted(AFFORDABLE, key=lambda case: -case.cost)
    if case.cost and case.is_for("ascend")
}

#: The outputs fit fp16, and the states do not.
OVERFLOWS = {"heads": 1, "dtype": torch.float16, "scale": 1e-3, "state_magnitude": 1e6}
# Paths that only this backend has: wide tiles, and every way to reach a strided pool.
WIDE = {"key_heads": 14, "value_heads": 28}
OWN = [
    Conv((1, 9, 2), **WIDE, columns=4, history="last", bias=True).named("widest-tile"),
    Conv((1, 9), **WIDE, columns=11, history="last", states="all").named("cache-beyond-window"),
    Conv((3, 40), columns=19, history="last", states="all").named("cache-in-bursts"),
    Conv((3, 40), columns=5, history="first", pool_dtype=torch.float32).named("cache-with-gaps"),
    Delta((70, 9), 1, 5, states="pool", state_dtype=torch.float16, v_first=True).named("spare"),
    Delta((40,), state_layout="transposed").named("states-of-two-layouts"),
    Delta((70,), heads=1, dtype=torch.float16, l2norm=True, key_magnitude=1e4).named("long-keys"),
    Delta((70,), heads=1, dtype=torch.float16, l2norm=True, key_magnitude=1e-4).named("short-keys"),
    Delta((70, 3, 0, 5), **OVERFLOWS, states="pool", v_first=True).named("overflow-in-a-pool"),
    Delta(
        (9, 2, 5), **OVERFLOWS, states="pool", slots=(1, 2, -1), forks={"read_indices": (0,) * 3}
    ).named("overflow-from-a-prefix"),
    Norm((70, 128), layout="sliced").named("heads-apart"),
    Norm((35, 256), gates=False).named("attention-heads"),
    Norm((2, 7168), torch.float16, layout="every-other").named("widest"),
    Norm((2, 17409), normalises=False).named("in-pieces"),
]
# With the number of blocks that makes them so.
RELAYS = [
    (Delta((300,), heads=1, l2norm=True, states="none").named("shared-chunk"), 2),
    (Delta((270, 5), heads=1, states="pool", v_first=True).named("shared-chunk-v-first"), 24),
    (Delta((260,), heads=3, dtype=torch.float16, state_dtype=torch.float16).named("round"), 2),
    (Delta((260,), **OVERFLOWS, states="pool").named("overflow"), 2),
]


def is_slow(case):
    if case.operator.endswith("_backward"):
        return case is not CHEAPEST_GRADIENTS[case.operator]
    return case.operator == "chunk_gated_delta_rule" and case.cost > 500 * 128


def run_on_both_routes(case, blocks, vectors_per_block=2):
    trial, outputs = case.prepare(), []
    for route in ("simulator", "model"):
        npu = EmulatedNpu(route, blocks)
        npu.vectors_per_block = vectors_per_block
        result = judge(case, trial, Target.emulated(route, npu))
        assert result.status == "passed", f"{route} with {blocks} blocks: {result.detail}"
        outputs.append(npu.output)
    # The routes add a row's elements in different orders, which now and then flips a rounding.
    assert torch.equal(*(output.isfinite() for output in outputs))
    simulated, modelled = (output.double().nan_to_num(0, 0, 0) for output in outputs)
    assert (simulated - modelled).norm() <= torch.finfo(outputs[0].dtype).eps / 2 * simulated.norm()


def shared(case):
    return pytest.param(case, id=case.name, marks=[pytest.mark.nightly] * is_slow(case))


@pytest.mark.parametrize("case", [shared(case) for case in AFFORDABLE if case.is_for("ascend")])
def test_shared_case(case):
    run_on_both_routes(case, BLOCK_COUNTS[zlib.crc32(case.name.encode()) % len(BLOCK_COUNTS)])


@pytest.mark.parametrize(("case", "blocks"), RELAYS, ids=[case.name for case, _ in RELAYS])
def test_relay(case, blocks):
    run_on_both_routes(case, blocks)


@pytest.mark.parametrize(
    "blocks", [3, 24, *(pytest.param(count, marks=pytest.mark.nightly) for count in (1, 20))]
)
@pytest.mark.parametrize("case", OWN, ids=lambda c: c.name)
def test_own_case(case, blocks):
    run_on_both_routes(case, blocks)


@pytest.mark.parametrize(
    "spec", [Conv((40, 9), unused_rows=3), Delta((1, 2), states="update", unused_rows=99), Norm()]
)
def test_a_launch_of_vector_cores_alone(spec):
    run_on_both_routes(spec.named("alone"), 3, vectors_per_block=1)


@pytest.mark.nightly
@pytest.mark.parametrize("operator", [n for n, e in entry_points().items() if "ascend" in e.takes])
def test_a_right_kernel_passes_its_first_use(operator):
    npu = EmulatedNpu("model", 24)
    npu.checks_first_use = True
    with route_cpu_tensors(npu, as_device=True):
        assert first_use.fault(entry_points()[operator], torch.device("cpu")) is None
    assert npu.calls > 0


def test_what_is_not_declared_is_refused_before_any_launch():
    others = sorted((c for c in AFFORDABLE if not c.is_for("ascend")), key=lambda c: -c.cost)
    for case in {(c.operator, *c.call.values()): c for c in others if c.cost}.values():
        npu = EmulatedNpu("model")
        before = npu.launches
        result = judge(case, case.prepare(), Target.emulated("model", npu))
        assert (result.status, npu.launches) == ("refused", before)
        reasons = "expected (bfloat16 or|128|at most|silu)|no (FP8|ascend kernel|snapshot_offsets)"
        assert re.search(reasons, result.detail)
