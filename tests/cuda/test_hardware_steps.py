"""The tasks of the GPU command, rehearsed in the emulator with a fake of the clock."""

import re
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from ci.emulators.cuda import H100, EmulatedGpu, Mode
from ci.gates import targets
from ci.gates.cuda.machine_code import INTENTS
from ci.gpu import clock, graphs, model, on_gpu, peers, timings
from prefillkit import ops
from prefillkit.ops.conv1d_qkv.workloads import Convolution
from prefillkit.ops.gated_delta.workloads import DeltaRule
from prefillkit.ops.gated_norm.cases import Norm as NormCase
from prefillkit.ops.gated_norm.workloads import Norm
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.transpose_quant.workloads import Quantisation
from tests.cuda.support import faulty, kernels_run, target_of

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


def with_wrong_exp(build, kernel):
    return faulty(build, kernel, r"ex2\.approx\.ftz\.f32", "abs.f32", Mode.BOUNDS_ONLY)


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


@pytest.mark.parametrize(
    ("versions", "reason"), [([], "transformers is not installed"), (["4.57.0"], "is 4.57.0")]
)
def test_an_unfit_transformers_is_named(gpu, monkeypatch, versions, reason):
    found = [SimpleNamespace(version=version) for version in versions]
    monkeypatch.setattr(model, "metadata", SimpleNamespace(distributions=lambda name: found))
    rows = [task.run() for task in model.model_tasks(target_of(gpu), model.Sizes())]
    assert [(row["status"], reason in row["detail"]) for row in rows] == [("skipped", True)] * 3


@pytest.fixture
def model_rows(monkeypatch):
    # So that the layers choose their kernels as they do on a GPU, where matmuls stay torch's.
    monkeypatch.setattr(targets, "route_cpu_tensors", partial(route_cpu_tensors, as_device=True))
    monkeypatch.setattr("prefillkit.models.linear.dense._SLOW_DTYPES", ())
    sizes = model.Sizes(40, 64, 2, ("linear_attention", "full_attention"))
    return lambda gpu: [task.run() for task in model.model_tasks(target_of(gpu), sizes)]


@pytest.mark.nightly
def test_a_patched_model_prefills_decodes_and_trains(gpu, model_rows):
    rows = model_rows(gpu)
    assert [row["status"] for row in rows] == ["passed"] * 3, rows


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("kernel", "statuses"),
    [("prepare", ["failed"] * 3), ("update", ["passed", "failed", "passed"])],
)
def test_a_wrong_kernel_shows_in_the_model(build, model_rows, kernel, statuses):
    rows = model_rows(with_wrong_exp(build, kernel))
    assert [row["status"] for row in rows] == statuses, rows


@pytest.mark.nightly
def test_a_model_that_runs_the_stock_norm_fails(gpu, model_rows, monkeypatch):
    monkeypatch.setattr("prefillkit.models.qwen3_5.norms.can_fuse", lambda *_: False)
    assert {row["detail"] for row in model_rows(gpu)} == {
        "the model never called pk_private_gated_norm"
    }
