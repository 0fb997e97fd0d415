"""The GPU command's tasks that run models, rehearsed on small ones with fake meters."""

import sys
import time
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from ci.emulators.cuda import H100, EmulatedGpu, Mode
from ci.emulators.cuda.triton import EmulatedTriton
from ci.gpu import comparison, costs, deepseek, model, training
from prefillkit import ops
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from tests.cuda.support import target_of, with_wrong_exp

SIZES = model.Sizes(40, 64, 2, ("linear_attention", "full_attention"))
REFUSAL = "Triton >= 3.4.0 and < 3.7.1 on Hopper GPUs produces incorrect results"
measure = costs.measure


@pytest.fixture(autouse=True)
def milliseconds(monkeypatch):
    """Of the calls that take other than 1."""
    times = {}

    def fake(calls):
        return {name: costs.Cost(times.get(name, 1), 5, 0, 1) for name in calls}

    monkeypatch.setattr(costs, "measure", fake)
    return times


@pytest.fixture
def gpu(build):
    return EmulatedGpu(build, H100, Mode.BOUNDS_ONLY)


def rows_of(tasks_for, gpu, *arguments):
    with route_cpu_tensors(gpu, as_device=True):
        return [task.run() for task in tasks_for(target_of(gpu), *arguments)]


def statuses(rows):
    return [row["status"] for row in rows]


def test_the_meters(monkeypatch):
    gpu = SimpleNamespace(mode="default", events=[], peak=0)

    def call(launches):
        gpu.events += [SimpleNamespace(device_type=DeviceType.CUDA)] * launches
        gpu.events += [SimpleNamespace(device_type=DeviceType.CPU)]
        gpu.peak = max(gpu.peak, (1 + launches) << 20)
        time.sleep(launches / 1e3)
        for _ in range(launches * (gpu.mode == "warn")):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def profile(activities):
        gpu.events = []
        return nullcontext(SimpleNamespace(events=lambda: gpu.events))

    monkeypatch.setattr(costs, "profile", profile)
    for name, fake in {
        "synchronize": lambda: None,
        "set_sync_debug_mode": lambda mode: setattr(gpu, "mode", mode),
        "reset_peak_memory_stats": lambda: setattr(gpu, "peak", 0),
        "memory_allocated": lambda: 1 << 20,
        "max_memory_allocated": lambda: gpu.peak,
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    three, none = measure({"three": lambda: call(3), "none": lambda: call(0)}).values()
    assert str(three).endswith("(3 launches, 3 syncs, 3 MiB)") and three.milliseconds >= 3
    assert str(none).endswith("(uncounted launches, 0 syncs, 0 MiB)") and gpu.mode == "default"


@pytest.mark.parametrize(
    ("versions", "reason"), [([], "transformers is not installed"), (["4.57.0"], "is 4.57.0")]
)
def test_an_unfit_transformers_is_named(gpu, monkeypatch, versions, reason):
    found = [SimpleNamespace(version=version) for version in versions]
    monkeypatch.setattr(comparison, "metadata", SimpleNamespace(distributions=lambda name: found))
    rows = [*rows_of(model.model_tasks, gpu, SIZES), *rows_of(deepseek.deepseek_tasks, gpu)]
    assert [(row["status"], reason in row["detail"]) for row in rows] == [("skipped", True)] * 7


@pytest.mark.nightly
class TestQwen:
    @pytest.fixture(autouse=True)
    def torchs_matmuls(self, monkeypatch):
        """As on a GPU."""
        monkeypatch.setattr("prefillkit.models.linear.dense._SLOW_DTYPES", ())

    def test_it_prefills_decodes_and_trains_as_for_a_user(self, gpu):
        gpu.checks_first_use = True
        rows = rows_of(model.model_tasks, gpu, SIZES)
        assert statuses(rows) == ["passed"] * 3, rows
        assert gpu.verdicts and not any(gpu.verdicts.values())

    @pytest.mark.parametrize(
        ("kernel", "expected"),
        [("prepare", ["failed"] * 3), ("update", ["passed", "failed", "passed"])],
    )
    def test_a_wrong_kernel_shows(self, build, kernel, expected):
        rows = rows_of(model.model_tasks, with_wrong_exp(build, kernel), SIZES)
        assert statuses(rows) == expected, rows

    @pytest.mark.filterwarnings("ignore::prefillkit.FallbackWarning")
    def test_a_kernel_that_is_put_aside_shows(self, build):
        (gpu := with_wrong_exp(build, "norm_wide")).checks_first_use = True
        details = {row["detail"] for row in rows_of(model.model_tasks, gpu, SIZES)[:2]}
        assert details == {"the model never called pk_private_gated_norm"}

    def test_being_slower_than_stock_fails(self, gpu, milliseconds):
        milliseconds["prefillkit"] = 1.2
        assert statuses(rows_of(model.model_tasks, gpu, SIZES)) == ["failed"] * 3


@pytest.mark.parametrize(
    ("library", "status"), [("right", "passed"), ("wrong", "failed"), ("refusing", "skipped")]
)
def test_the_delta_rule_trains_beside_the_library(gpu, monkeypatch, library, status):
    def rule(q, k, v, g, beta):
        if library == "refusing":
            raise RuntimeError(REFUSAL)
        with route_cpu_tensors(None):
            return ops.chunk_gated_delta_rule(q, k, v, g * (1 + (library == "wrong")), beta)

    rules = SimpleNamespace(chunk_gated_delta_rule=rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", rules)
    monkeypatch.setattr(training, "find_spec", lambda _: True)
    monkeypatch.setattr(training, "RULE", (40, 1, 2))
    first, *_, last = training.training_tasks(target_of(gpu), SIZES)
    row = last.run()
    assert first.name == "model/training" and row["status"] == status, row
    assert (REFUSAL in row["detail"]) == ("essential" in row) == (library == "refusing")


@pytest.mark.parametrize(("ours", "status"), [(1.01, "skipped"), (1.5, "failed")])
def test_ours_is_still_judged_where_the_library_refuses_the_stock_model(gpu, ours, status):
    errors = []

    def use(model, _):
        if model is models.stock and errors:
            raise errors.pop()
        return lambda: [torch.tensor([model.value])]

    def fake(value):
        return SimpleNamespace(value=value, device="cpu", cpu=lambda: models.stock)

    models, given = comparison.Models(fake(1.0), fake(1.01), fake(ours)), (torch.ones(1), ())
    errors.append(RuntimeError(REFUSAL))
    row = models.compare(use, *given, target_of(gpu))
    assert row["status"] == status and [*row.get("costs", ["prefillkit"])] == ["prefillkit"]
    errors.append(torch.OutOfMemoryError("full"))
    with pytest.raises(torch.OutOfMemoryError):
        models.compare(use, *given, target_of(gpu))


def test_a_missing_library_is_named(gpu, monkeypatch):
    monkeypatch.setattr(training, "find_spec", lambda _: None)
    (row,) = rows_of(training.training_tasks, gpu, SIZES)
    assert row["status"] == "skipped" and "flash-linear-attention" in row["detail"]


@pytest.fixture
def small_deepseek(monkeypatch):
    sizes = {
        **{"vocab_size": 64, "hidden_size": 128, "moe_intermediate_size": 128},
        **{"num_attention_heads": 4, "head_dim": 64, "q_lora_rank": 128, "o_groups": 2},
        **{"o_lora_rank": 128, "index_n_heads": 32, "index_head_dim": 64, "index_topk": 30},
        **{"n_routed_experts": 3, "num_experts_per_tok": 2},
    }
    monkeypatch.setattr(deepseek, "CONFIG", deepseek.CONFIG | sizes)
    monkeypatch.setattr(deepseek, "TOKENS", 140)
    yield
    deepseek._weights.cache_clear()


@pytest.mark.nightly
def test_deepseek_runs_patched_and_packed_and_only_the_first_must_keep_up(
    build, gpu, small_deepseek, milliseconds
):
    gpu.triton = EmulatedTriton(build, H100, Mode.BOUNDS_ONLY)
    milliseconds["prefillkit"] = 2
    rows = rows_of(deepseek.deepseek_tasks, gpu)
    assert all(row["detail"].endswith("it is slower than stock") for row in rows), rows
    assert statuses(rows) == ["failed"] * 2 + ["passed"] * 2


@pytest.mark.nightly
def test_a_wrong_kernel_shows_in_deepseek(build, small_deepseek):
    gpu = with_wrong_exp(build, "attend16")
    gpu.triton = EmulatedTriton(build, H100, Mode.BOUNDS_ONLY)
    _, decode, *_ = deepseek.deepseek_tasks(target_of(gpu))
    with route_cpu_tensors(gpu, as_device=True):
        assert "expected at most 1.5" in decode.run()["detail"]
