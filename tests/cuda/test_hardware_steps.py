"""The tasks of the GPU command, rehearsed in the emulator with a fake of the clock."""

import re
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map

from ci.emulators.cuda import H100, EmulatedGpu, Mode
from ci.gates.cuda.machine_code import INTENTS
from ci.gpu import clock, graphs, guards, on_gpu, peers, timings, triton_timings
from prefillkit import ops
from prefillkit.ops.conv1d_qkv.workloads import Convolution
from prefillkit.ops.gated_delta.workloads import DeltaRule
from prefillkit.ops.gated_norm.cases import Norm as NormCase
from prefillkit.ops.gated_norm.workloads import Norm
from prefillkit.ops.runtime.gating.workload import Workload
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.transpose_quant.workloads import Quantisation
from tests.cuda.support import kernels_run, target_of, with_wrong_exp

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    monkeypatch.setattr(clock, "device_microseconds", lambda calls: dict.fromkeys(calls, 2.0))
    monkeypatch.setattr(clock, "peak_bytes_per_microsecond", lambda: 1e5)
    # It would import the compiler, which nothing here uses.
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)


@pytest.fixture
def gpu(build):
    return EmulatedGpu(build, H100, Mode.BOUNDS_ONLY)


def names(step, gpu):
    return [task.name for task in on_gpu.tasks_of(step, target_of(gpu))]


def test_the_first_step_tries_each_operator_at_once_and_times_the_published_shapes(gpu):
    first = names("first", gpu)
    operators = {"conv", "chunk", "update", "quant", "sparse", "norm"}
    assert {name.split("/")[0] for name in first[:6]} == operators
    assert {f"{kind}/16-48x32768" for kind in ("delta", "conv", "norm", "kernels")} <= {*first}
    assert not [name for name in first if re.search(r"\bfar\b|large/|matrix/", name)]
    assert {*names("memcheck", gpu)} == {*first} & {*names("accuracy", gpu)}


@pytest.mark.nightly
def test_the_sanitizers_cases_pass_and_reach_every_kernel(gpu):
    rows = [task.run() for task in on_gpu.tasks_of("memcheck", target_of(gpu))]
    assert {row["status"] for row in rows} == {"passed"}
    assert {*kernels_run(gpu)} == {*INTENTS}


def test_a_wrong_kernel_fails_its_case(build, gpu):
    for each, status in ((gpu, "passed"), (with_wrong_exp(build, "norm_narrow"), "failed")):
        (task,) = on_gpu.case_tasks([NormCase().named("small")], target_of(each))
        assert task.run()["status"] == status


@pytest.mark.parametrize(("name", "status"), [("x-far", "skipped"), ("small", "failed")])
def test_only_a_big_case_may_lack_memory(gpu, name, status):
    def trial(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    case = replace(NormCase().named(name), build=lambda: trial)
    assert on_gpu.case_tasks([case], target_of(gpu))[0].run()["status"] == status


@pytest.mark.parametrize("stale", [False, True])
def test_the_graph_check_starts_cold_and_tells_a_replay_from_stale_results(gpu, stale):
    calls_before = []

    def capture(call):
        calls_before.append(gpu.calls)
        outputs = call()
        return (lambda: outputs) if stale else call

    # The long ones differ only in their kernels.
    cases = [case for case in graphs.graph_cases(capture) if "split" not in case.name]
    statuses = set()
    for task in on_gpu.case_tasks(cases, target_of(gpu)):
        gpu.calls = 0
        statuses.add(task.run()["status"])
        assert calls_before[-1] == (0 if task.name.endswith("cold") else 2)
    assert statuses == {"failed" if stale else "passed"}


def test_a_time_stands_beside_the_published_one_only_if_the_result_is_right(
    build, gpu, monkeypatch
):
    monkeypatch.setattr(timings, "PUBLISHED", {(2, 4, 40): ("Peer", 8)})
    monkeypatch.setattr(clock, "kernel_microseconds", lambda _: {"prepare": 0.5, "scan": 1.5})
    tasks = [task for task in timings.first_timings(CPU) if task.name.endswith("2-4x40")]
    with route_cpu_tensors(gpu):
        delta, conv, norm, kernels = (task.run() for task in tasks)
    assert "0.25 times the 8 us published for Peer" in delta["detail"]
    assert (conv["microseconds"]["copy"], norm["microseconds"]["copy"]) == (2.0, 3.0)
    assert kernels["detail"] == "prepare 0.5 us, scan 1.5 us"
    with route_cpu_tensors(with_wrong_exp(build, "prepare")):
        wrong = tasks[0].run()
    assert wrong["status"] == "failed" and "microseconds" not in wrong


def test_the_quantisers_share_of_peak_bandwidth(monkeypatch):
    monkeypatch.setattr(peers, "find_spec", lambda _: None)
    row = timings.beside_peer("quant", partial(Quantisation, [128], 256, CPU))
    # 3 bytes for each element and 4 for each column, in 2 us, of 100,000 bytes in each.
    assert "49.7% of peak bandwidth" in row["detail"]


@pytest.mark.parametrize(
    "builder",
    [partial(Convolution, [40], 1, 2), partial(Quantisation, [256], 64), partial(Norm, 3, 128)],
)
def test_the_compiled_peers_compute_the_same(gpu, builder):
    work = builder(CPU)
    (peer,) = peers.peer_of(work, lambda function: function).values()
    with route_cpu_tensors(gpu):
        ours = work.run()
    for theirs, expected in zip(peer(), ours, strict=True):
        expected = (expected[0] if isinstance(expected, list) else expected).float()
        assert (theirs.float().view_as(expected) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("heads_done", [3, 1])
def test_a_peer_that_skips_heads_is_not_timed(gpu, monkeypatch, heads_done):
    def rule(*tokens, **options):
        out, state = ops.reference.chunk_gated_delta_rule(*tokens, **options)
        out[:, :, heads_done:] = 0
        return out, state

    rules = SimpleNamespace(chunk_gated_delta_rule=rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", rules)
    monkeypatch.setattr(peers, "find_spec", lambda _: True)
    with route_cpu_tensors(gpu):
        row = timings.beside_peer("delta", partial(DeltaRule, [9, 5], 1, 3, CPU))
    assert row["microseconds"]["prefillkit"] == 2.0
    assert ("flash-linear-attention" in row["microseconds"]) == (heads_done == 3)
    assert ("the peer does not run" in row["detail"]) == (heads_done == 1)


def test_a_missing_peer_is_named(monkeypatch):
    monkeypatch.setattr(peers, "find_spec", lambda package: package != "fla")
    row = next(timings.peer_timings(CPU)).run()
    assert row == {"status": "skipped", "detail": "flash-linear-attention is not installed"}


def test_the_first_use_tasks_pass_in_bf16_and_tell_a_wrong_kernel(build, gpu):
    rows = [task.run() for task in guards.first_use_tasks(target_of(gpu), "cuda")]
    assert [row["status"] for row in rows] == ["passed"] * 6
    assert {*kernels_run(gpu)} == {*INTENTS}
    tasks = guards.first_use_tasks(target_of(with_wrong_exp(build, "norm_wide")), "cuda")
    (task,) = (task for task in tasks if task.group == "gated_norm")
    assert task.run()["status"] == "failed"


@pytest.mark.nightly
@pytest.mark.parametrize(("trusts", "status"), [(0, "passed"), (1, "failed")])
def test_the_slot_tasks_want_the_assertion(build, gpu, monkeypatch, trusts, status):
    emulated = f"""from tests.cuda.support import *
from ci.build.cuda import cuda_builds
from prefillkit.ops.runtime.library import selection
gpu = EmulatedGpu(cuda_builds()[{build.variant.name!r}], H100, Mode.BOUNDS_ONLY)
selection.routing = with_context(gpu, trusts_indices={trusts}), True
"""
    monkeypatch.setattr(guards, "BAD_SLOTS", emulated + guards.BAD_SLOTS)
    assert [task.run()["status"] for task in guards.slot_tasks(target_of(gpu))] == [status] * 2


@pytest.mark.parametrize("fault", [None, "result", "replay"])
def test_a_triton_kernel_is_timed_only_if_it_is_right_and_replays(monkeypatch, fault):
    def shrunk(size):
        return size if isinstance(size, str) else size // 32 if size >= 512 else min(size, 4)

    small = {n: (kind, *map(shrunk, s)) for n, (kind, *s) in triton_timings.SHAPES.items()}
    monkeypatch.setattr(triton_timings, "SHAPES", small)
    monkeypatch.setattr(triton_timings, "timed", lambda *_: {"status": "passed"})
    monkeypatch.setattr(
        graphs, "capture_graph", lambda call: lambda: [t + (fault == "replay") for t in call()]
    )
    if fault == "result":
        monkeypatch.setattr(Workload, "plain", lambda work: tree_map(torch.neg, work.run()))
    statuses = {task.run()["status"] for task in triton_timings.triton_timings(CPU)}
    assert statuses == {"failed" if fault else "passed"}


def test_choices_agree_but_for_a_near_tie_and_random_ones_do_not():
    first, second = torch.rand(2, 4, 2048).topk(512).indices.sort().values.int()
    tied = first.clone()
    tied[0, 0] = 2048
    assert triton_timings.agrees(tied, first)
    assert not triton_timings.agrees(second, first)
    assert not triton_timings.agrees(first.flip(0), first)
