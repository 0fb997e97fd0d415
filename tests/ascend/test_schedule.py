"""The chunked kernel's schedule, for far more shapes than the models can run."""

import ctypes
from collections import defaultdict, deque
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ci.emulators.ascend import build
from ci.gates import ascend as gate
from prefillkit.ops.gated_delta.workloads import DeltaRule

CHUNK, SLICES, BATONS_PER_BLOCK = 64, 2, 4
#: The cube's products to prepare a chunk, and to take one slice of the state through it.
PREPARATION, STEP = 588, 640


class Leg(NamedTuple):
    block: int
    sequence: int
    head: int
    first_step: int
    end_step: int
    number: int
    baton: int


@pytest.fixture(scope="module")
def schedule(tmp_path_factory):
    library = tmp_path_factory.mktemp("schedule") / "schedule.so"
    source = Path(__file__).with_name("schedule.cpp")
    build.run_compiler(
        "-std=c++17", "-O1", "-shared", "-fPIC", f"-I{build.ROOT}", source, "-o", library
    )
    list_legs = ctypes.CDLL(str(library)).list_legs
    list_legs.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 2, ctypes.c_uint32, ctypes.c_void_p]

    def table(lengths, heads, blocks):
        bounds = torch.tensor([0, *accumulate(lengths)])
        shape = bounds.data_ptr(), len(lengths), heads, blocks
        rows = torch.empty(list_legs(*shape, None), len(Leg._fields), dtype=torch.int64)
        list_legs(*shape, rows.data_ptr())
        return rows

    return table


def cube_work(table, blocks):
    legs = Leg(*table.T)
    prepared = (legs.end_step + SLICES - 1) // SLICES - legs.first_step // SLICES
    work = PREPARATION * prepared + STEP * (legs.end_step - legs.first_step)
    return torch.zeros(blocks, dtype=torch.int64).index_add(0, legs.block, work)


def useful_work(lengths, heads):
    return heads * sum(-(-length // CHUNK) for length in lengths) * (PREPARATION + SLICES * STEP)


@pytest.mark.parametrize(("tokens", "heads", "blocks"), [(2048, 2, 20), (2400, 6, 24), (900, 5, 3)])
def test_these_weights_give_the_models_counts(schedule, tokens, heads, blocks):
    npu = gate.counting_npu(blocks)
    gate.count(DeltaRule([tokens], 1, heads, torch.device("cpu")), npu)
    counted = torch.tensor([core.work for core in npu.counters()[::3]])
    expected = cube_work(schedule([tokens], heads, blocks), blocks)
    torch.testing.assert_close(counted, expected, rtol=0.015, atol=0)


@pytest.mark.parametrize("blocks", gate.CHIPS)
@pytest.mark.parametrize("heads", gate.QWEN_RANKS)
def test_every_long_prompt_is_balanced(schedule, heads, blocks):
    """The mean leaves out the preparations that two legs both make."""
    for chunks in (*range(32, 257), 511, 1025, 4096, 4097):
        lengths = [chunks * CHUNK]
        busiest = cube_work(schedule(lengths, heads, blocks), blocks).max()
        assert busiest * blocks <= 1.25 * useful_work(lengths, heads), chunks


@pytest.mark.parametrize(
    ("lengths", "heads"), [([71, 2826, 2888], 12), ([480, 3159, 3038, 2944], 16)]
)
def test_a_short_prompt_does_not_push_two_long_scans_together(schedule, lengths, heads):
    busiest = cube_work(schedule(lengths, heads, 24), 24).max()
    assert busiest * 24 <= 1.25 * useful_work(lengths, heads)


@pytest.mark.nightly
@pytest.mark.parametrize("heads", [heads for heads in gate.QWEN_RANKS if heads <= 8])
def test_the_gate_holds_at_every_length_that_divides_badly(heads):
    """On the models, so for the vector cores and the bytes too. Longer prompts divide better."""
    for chunks in range(32, 32 + 128 // heads):
        workload = DeltaRule([chunks * CHUNK], gate.QWEN_RANKS[heads], heads, torch.device("cpu"))
        for blocks in gate.CHIPS:
            _, failures = gate.count(workload, gate.counting_npu(blocks))
            assert not failures, chunks


def run_to_the_end(legs):
    """Each block runs its legs in order, and a leg needs the one before it in its scan."""
    queues, finished = defaultdict(deque), defaultdict(int)
    for leg in legs:
        queues[leg.block].append(leg)
    while any(queues.values()):
        heads = [queue[0] for queue in queues.values() if queue]
        ready = [leg for leg in heads if finished[leg.sequence, leg.head] == leg.number]
        assert ready, "deadlock"
        for leg in ready:
            finished[leg.sequence, leg.head] += 1
            queues[leg.block].popleft()


@settings(max_examples=100)
@given(
    lengths=st.lists(st.integers(0, 400) | st.integers(0, 4000), min_size=1, max_size=6)
    | st.lists(st.integers(900, 1100), min_size=30, max_size=50),
    heads=st.integers(1, 3) | st.integers(1, 50),
    blocks=st.integers(1, 25),
)
def test_any_batch_is_covered_once_without_deadlock(schedule, lengths, heads, blocks):
    legs = [Leg(*row) for row in schedule(lengths, heads, blocks).tolist()]
    scans = defaultdict(list)
    for leg in sorted(legs, key=lambda leg: leg.number):
        scans[leg.sequence, leg.head].append(leg)
    assert len(scans) == len(lengths) * heads
    for (sequence, _), parts in scans.items():
        steps = SLICES * -(-lengths[sequence] // CHUNK)
        assert (parts[0].first_step, parts[-1].end_step) == (0, steps)
        for left, right in pairwise(parts):
            assert (left.end_step, left.baton) == (right.first_step, right.baton)
            assert min(leg.end_step - leg.first_step for leg in (left, right)) >= 2 * SLICES
    batons = [parts[0].baton for parts in scans.values() if len(parts) > 1]
    assert len(set(batons)) == len(batons)
    assert all(0 <= baton < BATONS_PER_BLOCK * blocks for baton in batons)
    run_to_the_end(legs)


@pytest.mark.parametrize(("lengths", "heads"), [([4096], 24), ([2048] * 4, 6), ([2048] * 64, 2)])
def test_scans_that_fill_the_chip_stay_whole(schedule, lengths, heads):
    assert len(schedule(lengths, heads, 24)) == len(lengths) * heads
