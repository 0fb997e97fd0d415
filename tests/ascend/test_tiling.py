"""The convolution's host tiling, as the kernel's cores read it."""

import ctypes
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ci.emulators.ascend import EmulatedNpu
from prefillkit.ops.runtime.gating.case import QWEN_HEADS, TP_SIZES

UB_BYTES = 184 * 1024
#: Vector passes over an element of Q or K, and of V.
QK_PASSES, V_PASSES = 17, 13
Four = ctypes.c_int64 * 4
Report = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(Four))


class Task(NamedTuple):
    core: int
    span: int
    first_channel: int
    channels: int
    first_row: int
    end_row: int


def tile(rows, qk_channels, v_channels, cores, head_dim=128, ub_bytes=UB_BYTES):
    """The tasks, once they are shown to cover everything once, head-aligned and within UB."""
    tasks = []
    report = Report(lambda core, span, task: tasks.append(Task(core, span, *task.contents)))
    shape = Four(rows, qk_channels, v_channels, head_dim)
    used = EmulatedNpu("model").library.pk_emulator_conv_tasks(shape, ub_bytes, cores, report)
    assert used <= ub_bytes

    runs = defaultdict(list)
    for task in tasks:
        end = task.first_channel + task.channels
        assert 0 < task.channels <= task.span
        assert task.first_channel % head_dim == 0
        assert not task.first_channel < qk_channels < end
        runs[task.first_channel, end].append((task.first_row, task.end_row))
    assert_partition(runs, qk_channels + v_channels)
    for ranges in runs.values():
        assert_partition(ranges, rows)
    return tasks


def assert_partition(ranges, size):
    ranges = sorted(ranges)
    assert (ranges[0][0], ranges[-1][1]) == (0, size)
    assert all(start < end for start, end in ranges)
    assert all(left[1] == right[0] for left, right in pairwise(ranges))


def qwen(model, tp):
    key_heads, value_heads = QWEN_HEADS[model]
    return 2 * key_heads // tp * 128, value_heads // tp * 128


@settings(max_examples=400)
@given(
    rows=st.integers(1, 100) | st.integers(1, 2**33),
    key_heads=st.integers(0, 64),
    v_channels=st.integers(1, 1024).map(lambda sixteens: 16 * sixteens),
    cores=st.integers(2, 64),
    head_dim=st.sampled_from([64, 128, 256]),
    ub_bytes=st.integers(32 * 1024, 256 * 1024),
)
def test_any_shape_is_covered_once(rows, key_heads, v_channels, cores, head_dim, ub_bytes):
    assert tile(rows, 2 * key_heads * head_dim, v_channels, cores, head_dim, ub_bytes)


@pytest.mark.parametrize("tp", TP_SIZES)
@pytest.mark.parametrize("model", QWEN_HEADS)
@settings(max_examples=25)
@given(rows=st.integers(512, 262145), cores=st.sampled_from([40, 48]))
def test_every_model_is_balanced(model, tp, rows, cores):
    qk_channels, v_channels = qwen(model, tp)
    work = [0] * cores
    for task in tile(rows, qk_channels, v_channels, cores):
        passes = QK_PASSES if task.first_channel < qk_channels else V_PASSES
        work[task.core] += passes * task.channels * (task.end_row - task.first_row)
    assert max(work) <= 1.15 * sum(work) / cores


@pytest.mark.parametrize("cores", [40, 48])
@pytest.mark.parametrize("rows", [2048, 16384])
def test_27b_at_tp2_has_a_qk_tile_and_a_v_tile(rows, cores):
    tiles = {(task.first_channel, task.channels) for task in tile(rows, *qwen("27B", 2), cores)}
    assert tiles == {(0, 2048), (2048, 3072)}


def test_one_token_is_spread_by_channel():
    assert len({task.core for task in tile(1, *qwen("27B", 2), 48)}) == 40


def test_keys_without_values():
    assert len(tile(4096, 256, 0, 48)) == 48
