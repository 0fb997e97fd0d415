"""The regression and install gates, and how a gate is run."""

import random
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ci.gates import regression
from ci.gates.cases import Mismatch
from ci.gates.clean_room import CleanRoom
from ci.gates.comparison import CALL_LIMIT, LIMIT, Comparison, Interval
from ci.gates.install import native_error
from ci.gates.model_workloads import MODELS, model_call
from ci.gates.report import GateError, read_report
from ci.previous_release import COMMIT
from ci.release import baseline
from ci.release.gating import run_gate
from ci.steps import ReleaseError
from prefillkit.bench import timing
from prefillkit.ops.runtime.library.backend import Backend
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from tests.ci.release.fakes import library, make_wheel

#: A fake of the workloads and of the clock, so that no time is measured.
WORKLOADS = """
import pathlib
import sys
import time
import torch
import prefillkit

assert not any(folder.endswith("ci/gates") for folder in sys.path), "it would hide torch's `cuda`"

clock = [0.0]
time.perf_counter = lambda: clock[0]
pathlib.Path.exists = lambda path: False

SHAPES = vars(prefillkit)

class build:
    def __init__(self, name, device):
        self.seconds, self.value = SHAPES[name]

    def run(self):
        if isinstance(self.value, str):
            raise ValueError(self.value)
        clock[0] += self.seconds
        return torch.tensor([self.value])
"""


def passes(slowdown, noise, seed, limit=LIMIT):
    """On a modelled machine with bursts of other work, where a process can be 2% lucky."""
    draw, comparison = random.Random(seed), Comparison(limit)

    def turn():
        return draw.lognormvariate(0, noise) * (draw.uniform(1, 4) if draw.random() < 0.1 else 1)

    for _ in range(3):
        ours = slowdown * draw.uniform(0.98, 1.02)
        if not comparison.cleared:
            comparison.sit(lambda ours=ours: ours * min(turn(), turn()) / min(turn(), turn()))
    return comparison.passed


@pytest.mark.parametrize("noise", [0, 0.03, 0.1])
def test_the_same_speed_always_passes_and_15_percent_slower_never(noise):
    assert all(passes(1.0, noise, seed) for seed in range(20))
    assert not any(passes(1.15, noise, seed) for seed in range(20))


def test_a_tiny_call_may_slow_a_little_but_not_by_three_quarters():
    assert all(passes(1.2, 0.1, seed, CALL_LIMIT) for seed in range(20))
    assert not any(passes(1.75, 0.1, seed, CALL_LIMIT) for seed in range(20))


def test_the_interval_is_the_sign_tests():
    # Of 16 fair coins, at most 1 is heads with chance 0.0003, and at most 2 with 0.002.
    assert Interval.of(range(16)) == Interval(7.5, 1, 14, 16)
    with pytest.raises(ValueError, match="too few"):
        Interval.of([1.0] * 9)


def test_no_side_runs_twice_in_a_row():
    order = []

    def side(name):
        answer = SimpleNamespace(answer=lambda: order.append(name) or "1.0")
        return SimpleNamespace(send=lambda request: answer)

    regression._sit(Comparison(), side("ours"), side("theirs"))
    assert order == ["ours", "theirs"] * 15


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Compares two fakes, each given as its `__init__.py`."""
    monkeypatch.setattr(regression, "_SITTINGS", 1)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    # An editable install's hook would come before PYTHONPATH. The gate refuses such an install.
    hook = "import sys, importlib.machinery as m; sys.meta_path.insert(0, m.PathFinder)"
    bench = {"shapes": WORKLOADS, "timing": Path(timing.__file__).read_text()}
    shared = {f"prefillkit/bench/{name}.py": text for name, text in bench.items()}

    def wheel(version, source):
        files = shared | {"prefillkit/__init__.py": source, "sitecustomize.py": hook}
        return make_wheel(tmp_path, version=version, files=files).path

    return lambda new, old, *names: regression.compare(
        wheel("0.2.0", new), wheel("0.1.0", old), [("kernel", name) for name in names], "cpu"
    )


def test_each_side_runs_its_own_wheel_and_what_the_previous_lacks_is_left_out(compare, monkeypatch):
    accepted = {("0.1.0", "changed"): 1.3, ("0.0.9", "slower"): 1.3}
    monkeypatch.setattr(regression, "ACCEPTED", accepted)
    old, new = "slower = changed = 1, 0.0", "slower = 1.15, 0.0; changed = new = 1.3, -0.0"
    (slower, changed), lacking = compare(new, old, "new", "slower", "changed")
    assert (slower["passed"], slower["same"], slower["ratio"]) == (False, True, pytest.approx(1.15))
    assert (changed["passed"], changed["same"]) == (True, False)
    assert lacking == ["new"]


@pytest.mark.nightly
def test_a_wheel_that_lacks_its_own_workload_fails(compare):
    with pytest.raises(GateError, match=r"0\.2\.0.* lacks the operator of new"):
        compare("", "new = 1, 0.0", "new")


@pytest.mark.nightly
@pytest.mark.parametrize("old", ["refused = 1, 'x is bad'", "import absent"])
def test_a_crash_of_the_previous_release_is_not_a_lack(compare, old):
    with pytest.raises(GateError, match=r"0\.1\.0.* stopped while running"):
        compare("refused = 1, 0.0", old, "refused")


@pytest.mark.parametrize("name", MODELS)
def test_a_model_workload_runs_the_kernels_and_repeats_itself(name):
    pytest.importorskip("transformers", reason="it needs Python 3.11")
    call, backend = model_call(name), CpuBackend()
    with route_cpu_tensors(backend):
        torch.testing.assert_close(call(), call(), rtol=0, atol=0)
    # The previous release trains DeepSeek-V4 on the stock code.
    assert backend.calls or name == "deepseek_v4/training"


def test_a_file_that_is_no_wheel_is_refused():
    with pytest.raises(GateError, match="cannot read the wheel"):
        regression.compare(timing.__file__, timing.__file__, [("kernel", "slower")], "cpu")


def test_what_the_previous_release_lacks_is_reported(run_main, tmp_path, monkeypatch, capsys):
    row = {"workload": "a", "ratio": 1, "low": 1, "high": 1, "rounds": 14}
    results = [row | {"passed": True, "same": True}]
    monkeypatch.setattr(regression, "compare", lambda *arguments: (results, ["toy/a"]))
    previous = f"--previous={make_wheel(tmp_path, version='0.1.0').path}"
    status, report = run_main(regression, previous)
    assert (status, report["not_applicable"], report["same_results"]) == (0, ["toy/a"], "yes")
    assert re.search("toy/a +not applicable", capsys.readouterr().out)
    results.clear()
    assert run_main(regression, previous) == (2, False)


def test_without_a_previous_release_both_are_not_applicable(run_main, capsys):
    status, report = run_main(regression)
    assert (status, report["same_results"]) == (0, "not applicable")
    assert capsys.readouterr().out.count("not applicable") == 2


def test_another_projects_wheel_is_no_previous_release(run_main, tmp_path, capsys):
    assert run_main(regression, f"--previous={make_wheel(tmp_path, 'cu13').path}") == (2, False)
    assert "expected a wheel of prefillkit\n" in capsys.readouterr().err


def test_the_install_gate_needs_an_error_from_the_library(tmp_path):
    assert "size field" in native_error(CpuBackend())
    (tmp_path / "lib.so").write_bytes(library())
    with pytest.raises(Mismatch, match="bad input was accepted"):
        native_error(Backend(tmp_path / "lib.so"))


def test_a_commit_is_built_unless_a_released_wheel_is_at_hand(tmp_path, monkeypatch):
    monkeypatch.setattr(baseline, "built_from", lambda commit, like: commit)
    wheel = make_wheel(tmp_path)
    assert baseline.baseline(wheel, tmp_path, tmp_path) == COMMIT
    released = make_wheel(tmp_path, version="0.1.0").path
    assert baseline.baseline(wheel, tmp_path, tmp_path) == released
    assert baseline.baseline(wheel, "abc", tmp_path) == "abc"


def test_a_gate_that_crashes_leaves_a_failure_in_place_of_a_pass(tmp_path, gated_wheel):
    wheel, room = gated_wheel("cu13", hardware=True), CleanRoom(tmp_path)
    room.python.parent.mkdir(parents=True)
    room.python.symlink_to(sys.executable)
    with pytest.raises(ReleaseError, match="failed the accuracy gate"):
        run_gate(room, wheel, "accuracy")
    assert read_report(wheel.report("accuracy"))["passed"] is False
