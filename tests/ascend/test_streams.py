"""A launch ends, with the same bits, on whichever AI cores another stream's kernel leaves it.

The emulated rival holds its cores until the launch is over, as it would if it waited for the
launch's. So if each of two launches passes this, the two cannot hang each other.
"""

import pytest
import torch

from ci.emulators.ascend import EmulatedNpu
from prefillkit import ops
from prefillkit.ops.gated_delta.cases import Delta
from prefillkit.ops.runtime.library.selection import route_cpu_tensors

RELAYS = Delta((390, 5), heads=1, states="pool")


def ran_relays(npu):
    """Without them, only one block works on each of the two scans."""
    return sum(core.work > 0 for core in npu.counters()[::3]) > 2


@pytest.mark.parametrize("route", ["simulator", "model"])
def test_two_streams_split_the_chip(route):
    npu, results = EmulatedNpu(route, 3), []
    tokens, (states, options) = RELAYS.draw_tokens(), RELAYS.draw_states()
    for npu.held_blocks in (0, 1, 2):
        with route_cpu_tensors(npu):
            results.append(RELAYS.call(ops, tokens, states.clone(), options))
        assert all(map(torch.equal, results[0], results[-1]))
        assert route != "model" or ran_relays(npu) == (npu.held_blocks == 0)


@pytest.mark.parametrize(
    ("blocks", "seeds"), [(3, 60), pytest.param(24, 60, marks=pytest.mark.nightly)]
)
def test_blocks_agree_whenever_each_starts(blocks, seeds):
    npu, outcomes = EmulatedNpu("model", blocks), set()
    npu.only_counts = True
    tokens, (states, options) = RELAYS.draw_tokens(), RELAYS.draw_states()
    for npu.timing_seed in range(seeds):
        with route_cpu_tensors(npu):
            RELAYS.call(ops, tokens, states, options)
        outcomes.add((ran_relays(npu), sum(core.work for core in npu.counters()[::3])))
    # Blocks that disagreed would hang, or else leave out some work or do it twice.
    assert sorted(relayed for relayed, _ in outcomes) == [False, True]
