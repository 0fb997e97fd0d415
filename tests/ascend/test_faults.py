"""Each route catches the faults that it is there for, planted in the kernels' own source."""

import re
import shutil
from typing import NamedTuple

import pytest
import torch

from ci.emulators.ascend import EmulatedNpu, build
from ci.gates import ascend as gate
from ci.gates.accuracy import judge
from ci.gates.targets import Target
from prefillkit import ops
from prefillkit.ops.conv1d_qkv.cases import Conv
from prefillkit.ops.conv1d_qkv.workloads import Convolution
from prefillkit.ops.gated_delta.cases import Delta
from prefillkit.ops.gated_delta.workloads import DeltaRule
from prefillkit.ops.gated_norm.cases import Norm
from prefillkit.ops.runtime.library.selection import route_cpu_tensors

CPU = torch.device("cpu")
CONV = Conv((150,), states="all").named("planted")
CHUNK = Delta((70,), heads=1).named("planted")
RELAY = Delta((260,), heads=1).named("planted")
NORM = Norm((200, 128)).named("planted")
OVERFLOW = Delta(
    (70,), heads=1, dtype=torch.float16, states="pool", scale=1e-3, state_magnitude=1e6
).named("planted")
FORK = Delta((9,), heads=1, states="pool", slots=(1,), forks={"read_indices": (0,)}).named(
    "planted"
)
WRONG = "times the tolerance|NaN"


class Fault(NamedTuple):
    file: str
    correct: str
    #: PLANTED is true while this fault is switched on.
    faulty: str
    case: object = CONV
    #: What each route reports. The simulator cannot see all.
    model: str | None = None
    simulator: str | None = None


def skipped(file, statement, *expected):
    return Fault(file, statement, f"if (!PLANTED) {{ {statement} }}", *expected)


CONV_KERNEL = "conv1d_qkv/ascend/kernel.h"
CUBE, VECTOR = "gated_delta/ascend/chunk_cube.h", "gated_delta/ascend/chunk_vector.h"
ROLL_CALL, MOVES = "runtime/ascend/roll_call.h", "composite/ascend/kernel.h"
FAULTS = {
    "missing flag": skipped(
        "runtime/ascend/strided.h", "order<PIPE_MTE2, PIPE_V>();", CONV, "pipe hazard: V reads UB"
    ),
    "missing cube flag": skipped(
        "runtime/ascend/cube.h",
        "order<PIPE_FIX, PIPE_MTE1>();",
        CHUNK,
        "pipe hazard: MTE1 reads L1",
    ),
    "missing barrier": Fault(
        "runtime/ascend/vector.h",
        "pto::TCOLEXPANDMUL(out, in, row);",
        "pto::TCOLEXPANDMUL(out, in, row); if (PLANTED) return;",
        CHUNK,
        "pipe hazard: V reads UB at .* while V",
    ),
    "flag left set": skipped(CONV_KERNEL, "inbox_.close();", CONV, "left set"),
    "stores left atomic": skipped(
        "runtime/ascend/core.h", "set_atomic_none();", CONV, "atomic mode"
    ),
    "cube's stores left atomic": skipped(
        "runtime/ascend/cube.h", "start_core();", CHUNK, "atomic mode is not reset, on the cube"
    ),
    "boundary left in L1": skipped(
        "runtime/ascend/cube.h", "set_l1_3d_size(uint64_t{0});", CHUNK, "boundary in L1"
    ),
    "missing cross-core signal": skipped(
        CUBE, "signal_peer<PIPE_FIX>(kGramsReady);", CHUNK, "deadlock", "deadlock"
    ),
    "missing cross-core wait": skipped(
        CUBE, "await_peer(kInitialStateReady);", CHUNK, "race in global memory", "left raised"
    ),
    "cross-core signal on the wrong pipe": Fault(
        VECTOR,
        "signal_peer<PIPE_MTE3>(kOperandsReady);",
        "PLANTED ? signal_peer<PIPE_V>(kOperandsReady) : signal_peer<PIPE_MTE3>(kOperandsReady);",
        CHUNK,
        "race in global memory",
    ),
    "overlapping tiles in UB": Fault(
        CONV_KERNEL,
        "j == 0 ? ub_.sum : ub_.term",
        "j == 0 ? ub_.sum : PLANTED ? ub_.sum + 64 : ub_.term",
        CONV,
        WRONG,
        WRONG,
    ),
    "overlapping tasks": Fault(
        CONV_KERNEL,
        "cut(sequence, task_.end_row)",
        "cut(sequence, task_.end_row + PLANTED)",
        CONV,
        "race in global memory",
    ),
    "UB overflow": Fault(
        CONV_KERNEL,
        "outbox_(ub_.outputs,",
        "outbox_(PLANTED ? Ub<Bits>{190 * 1024} : ub_.outputs,",
        CONV,
        "UB overflow",
        "assertion failed: byteOffset",
    ),
    "misaligned tile": Fault(
        CONV_KERNEL,
        "tap = ub_.taps + j * ub_.span",
        "tap = ub_.taps + (j * ub_.span + PLANTED)",
        CONV,
        "misaligned",
    ),
    "store past the output": Fault(
        CUBE,
        "leg_.scan.chunk_rows(index * kChunk)",
        "PLANTED ? kChunk : leg_.scan.chunk_rows(index * kChunk)",
        CHUNK,
        "outside the call's outputs",
    ),
    "weights reloaded": Fault(
        CONV_KERNEL,
        "int slot = fetch_tokens(",
        "if (PLANTED) { load_weights(); } int slot = fetch_tokens(",
    ),
    "state taken too early": Fault(
        CUBE,
        "await_counter(baton",
        "if (!PLANTED || slice == 0) await_counter(baton",
        RELAY,
        "race in global memory",
    ),
    "state handed on before it is stored": Fault(
        CUBE,
        "pipe_barrier(PIPE_ALL);\n    set_counter",
        "if (!PLANTED) { pipe_barrier(PIPE_ALL); } set_counter",
        RELAY,
        "race in global memory",
    ),
    "state never handed on": skipped(
        CUBE, "set_counter(baton.counter(slice), leg_.number + 1);", RELAY, "deadlock", "deadlock"
    ),
    "counters not cleared": Fault(
        CUBE,
        "number < batons;",
        "number < batons && !PLANTED;",
        RELAY,
        *["before it is cleared"] * 2,
    ),
    "missing barrier across blocks": skipped(
        ROLL_CALL, "if (together) meet_all_cubes(flag);", RELAY, WRONG, WRONG
    ),
    "answer left for the next replay": skipped(
        ROLL_CALL, "set_counter(counter(get_block_idx()), 0);", RELAY, *["is left set"] * 2
    ),
    "no roll call": Fault(
        ROLL_CALL, "= all_are_present() &&", "= PLANTED ? true : all_are_present() &&"
    ),
    "no second round": Fault(ROLL_CALL, "&& all_are_ready();", "&& (PLANTED || all_are_ready());"),
    "overflow not redone": Fault(
        "gated_delta/ascend/update.h",
        "if (!overflowed(",
        "if (PLANTED || !overflowed(",
        OVERFLOW,
        WRONG,
        WRONG,
    ),
    "overflow stored": Fault(
        VECTOR, "&& overflowed(", "&& !PLANTED && overflowed(", OVERFLOW, WRONG, WRONG
    ),
    "own slot read": Fault(
        "gated_delta/ascend/vector_io.h",
        "slot = initial_slot(a, scan.n);",
        "slot = PLANTED ? state_slot(a, scan.n) : initial_slot(a, scan.n);",
        FORK,
        WRONG,
        WRONG,
    ),
    "slot stored before all are loaded": skipped(MOVES, "order<PIPE_MTE2, PIPE_MTE3>();"),
    "norm's input overwritten": Fault(
        "gated_norm/ascend/kernel.h",
        "ub_.inbox + 2 * slot *",
        "ub_.inbox + 2 * (PLANTED ? 0 : slot) *",
        NORM,
        "pipe hazard",
        WRONG,
    ),
    "idle cores": Fault(
        "gated_delta/ascend/schedule.h",
        "if (spare_heads_ > 0)",
        "if (spare_heads_ > 0 && !PLANTED)",
    ),
    "state sent with every chunk": Fault(
        VECTOR,
        "send_attention(exchange);",
        "send_attention(exchange);"
        "if (PLANTED) { send_split(exchange_.final_state, ub_.state, kOwnState); }",
    ),
}


@pytest.fixture(scope="module")
def faulty_npu(tmp_path_factory):
    """One build for each route holds all the faults, each behind its own number."""
    root = tmp_path_factory.mktemp("faulty")
    shutil.copytree(build.ROOT / "ops", root / "ops")
    for number, fault in enumerate(FAULTS.values(), 1):
        path = root / "ops" / fault.file
        assert path.read_text().count(fault.correct) == 1, fault
        faulty = fault.faulty.replace("PLANTED", f"bool(emulator::planted_fault == {number})")
        path.write_text(path.read_text().replace(fault.correct, faulty))
    libraries = {route: build.build_library(route, root) for route in ("simulator", "model")}

    def make(route, name, blocks=2):
        npu = EmulatedNpu(route, blocks, libraries[route])
        npu.planted_fault = [None, *FAULTS].index(name)
        return npu

    return make


def verdict(case, npu):
    return judge(case, case.prepare(), Target.emulated(npu.route, npu))


@pytest.mark.parametrize("route", ["simulator", "model"])
@pytest.mark.parametrize(
    "case", [CONV, RELAY, NORM, OVERFLOW, FORK], ids=lambda case: case.operator
)
def test_the_faulty_build_passes_with_every_fault_off(faulty_npu, route, case):
    assert verdict(case, faulty_npu(route, None)).status == "passed"


@pytest.mark.parametrize(
    ("name", "route"),
    [(n, r) for n, fault in FAULTS.items() for r in ("simulator", "model") if getattr(fault, r)],
)
def test_fault_is_caught(faulty_npu, name, route):
    result = verdict(FAULTS[name].case, faulty_npu(route, name))
    assert result.status == "failed"
    assert re.search(getattr(FAULTS[name], route), result.detail), result.detail


@pytest.mark.parametrize("route", ["simulator", "model"])
def test_without_a_roll_call_a_second_stream_hangs_the_chip(faulty_npu, route):
    npu = faulty_npu(route, "no roll call")
    npu.held_blocks = 1
    assert "deadlock" in verdict(RELAY, npu).detail


def test_without_the_second_round_a_late_block_hangs(faulty_npu):
    npu, tokens = faulty_npu("model", "no second round"), Delta((260,), heads=1).draw_tokens()
    npu.only_counts = True
    with route_cpu_tensors(npu), pytest.raises(RuntimeError, match="deadlock"):
        for npu.timing_seed in range(60):
            ops.chunk_gated_delta_rule(*tokens)


def test_a_swap_of_slots_needs_its_flag(faulty_npu, move_slots):
    npu, states = faulty_npu("model", "slot stored before all are loaded"), torch.randn(2, 16)
    with pytest.raises(RuntimeError, match=r"race in global memory|pipe hazard"):
        move_slots(npu, states, states, [1, 0], [0, 1], [1, 1])


@pytest.mark.parametrize(
    ("name", "workload", "figure"),
    [
        ("weights reloaded", lambda: Convolution([1] * 256, 4, 8, CPU, resumes=True), "traffic is"),
        ("idle cores", lambda: DeltaRule([2048], 2, 6, CPU), "imbalance is"),
        ("state sent with every chunk", lambda: DeltaRule([2048], 2, 6, CPU), "all bytes are"),
    ],
)
def test_speed_gate_fails(faulty_npu, monkeypatch, capsys, name, workload, figure):
    monkeypatch.setattr(gate, "workloads", lambda: [(name, workload(), [gate.BLOCKS])])
    for planted, status in ((None, 0), (name, 1)):
        npu = faulty_npu("model", planted, gate.BLOCKS)
        monkeypatch.setattr(gate, "EmulatedNpu", lambda *_, npu=npu: npu)
        assert gate.main([]) == status
    assert figure in capsys.readouterr().out


@pytest.mark.parametrize(
    "workload",
    [lambda: Convolution([70, 3], 1, 2, CPU, resumes=True), lambda: DeltaRule([300, 9], 1, 1, CPU)],
    ids=["convolution", "relay"],
)
def test_counting_alone_gives_the_counts_of_a_real_run(workload):
    counters = []
    for npu in (EmulatedNpu("model", 2), gate.counting_npu(2)):
        gate.count(workload(), npu)
        counters.append(npu.counters())
    assert counters[0] == counters[1]


def test_speed_gate_counts_launches():
    twice = Convolution([4096], 1, 1, CPU, resumes=True)
    twice.run = lambda once=twice.run: (once(), once())
    _, failures = gate.count(twice, EmulatedNpu("model", 2))
    assert failures == ["2 launches, expected 1"]
