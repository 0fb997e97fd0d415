"""A step keeps what it has when a task crashes, hangs or outlasts it. No GPU is needed for that."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ci.environments import ROOT
from ci.gates.report import read_report
from ci.gpu.supervisor import Step
from ci.gpu.tasks import Orders

#: Runs the tasks that its arguments name, each as GROUP/BEHAVIOUR.
WORKER = """
import atexit, json, os, sys, time
from ci.gpu.tasks import Orders, Task, serve, skipped

spoilt = []
def synchronize():
    assert not spoilt

def passes(*_):
    return {"status": "passed"}

def exits_with_1():
    print("========= Invalid __global__ read", flush=True)
    return passes(atexit.register(os._exit, 1))

def hangs():
    print("pid", os.getpid(), flush=True)
    time.sleep(600)

behaviours = {
    "passes": passes,
    "skips": lambda: skipped("a peer is not installed"),
    "raises": lambda: 1 / 0,
    "spoils": lambda: spoilt.append(1) or {"status": "failed", "detail": "illegal address"},
    "dies": lambda: os._exit(9),
    "hangs": hangs,
    "exits-with-1": exits_with_1,
    "prints": lambda: passes(os.write(1, b"\\xff no line end")),
}
pairs = [name.split("/") for name in sys.argv[1:-1]]
tasks = [Task(f"{g}/{b}", g, behaviours[b], 0.2 if g == "brief" else 600) for g, b in pairs]
serve(tasks, Orders(**json.loads(sys.argv[-1])), synchronize, gpu="a fake")
"""


@pytest.fixture
def run(tmp_path):
    def run(*tasks, kind=Step, worker=WORKER):
        step = kind("first", tmp_path / "first.json", 300)
        verdict = step.run([sys.executable, "-c", worker, *tasks], ROOT, os.environ)
        report = read_report(step.report)
        assert report["passed"] == verdict.startswith("passed")
        return verdict, report, [(row["task"], row["status"]) for row in report["results"]]

    return run


def test_a_pass_names_what_it_skipped(run):
    verdict, report, _ = run("a/passes", "a/prints", "b/skips")
    assert verdict == "passed: 2 passed, 1 skipped\n    skipped: a peer is not installed"
    assert (report["complete"], report["gpu"]) == (True, "a fake")


def test_skipping_everything_is_no_pass(run):
    assert run("a/skips")[0].startswith("NOT RUN")


def test_an_exception_costs_one_task(run, capsys):
    verdict, _, rows = run("a/raises", "a/passes")
    assert (verdict, rows[1]) == ("FAILED: 1 failed, 1 passed", ("a/passes", "passed"))
    assert "FAILED a/raises: ZeroDivisionError" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "detail"),
    [("a/spoils", "illegal address"), ("a/dies", "status 9"), ("brief/hangs", "it hung")],
)
def test_a_crash_or_a_hang_costs_only_its_group(run, fault, detail):
    sibling = fault.split("/")[0] + "/passes"
    verdict, report, rows = run("b/passes", fault, sibling, "c/passes")
    assert verdict.startswith("FAILED") and report["complete"]
    assert rows[:2] == [("b/passes", "passed"), (fault, "failed")]
    assert rows[-2:] == [(sibling, "skipped"), ("c/passes", "passed")]
    assert detail in report["results"][1]["detail"]


def test_a_sanitizers_status_fails_the_step_and_its_findings_are_kept(run):
    verdict, report, rows = run("a/exits-with-1", "a/passes")
    assert verdict.startswith("FAILED") and rows[-1] == ("first", "failed")
    assert report["output"] == ["========= Invalid __global__ read"]


@pytest.mark.parametrize("worker", ["import no_such_module", "pass"])
def test_a_process_that_runs_no_task_fails(run, worker):
    assert run(worker=worker)[0] == "FAILED: 1 failed"


def test_running_out_of_time_keeps_the_results_so_far(run):
    class EndsAfterOneTask(Step):
        def _add(self, row, name):
            super()._add(row, name)
            self.deadline = time.time()

    verdict, report, rows = run("a/passes", "a/hangs", "b/passes", kind=EndsAfterOneTask)
    assert verdict == "OUT OF TIME: 1 passed, 2 not reached"
    assert (report["complete"], rows) == (False, [("a/passes", "passed")])


def test_no_task_starts_in_the_closing_seconds(tmp_path):
    step = Step("first", tmp_path / "first.json", 300)
    step.orders = Orders(until=0)
    verdict = step.run([sys.executable, "-c", WORKER, "a/passes"], ROOT, os.environ)
    assert verdict == "OUT OF TIME: 1 not reached"


def test_an_interrupt_ends_the_worker_and_leaves_a_report(tmp_path):
    program = f"""
import os, pathlib, signal, sys
from ci.gpu.supervisor import Step
signal.signal(signal.SIGINT, signal.default_int_handler)
command = [sys.executable, "-c", {WORKER!r}, "a/passes", "a/hangs"]
Step("first", pathlib.Path(sys.argv[1]), 300).run(command, ".", os.environ)
"""
    command = [sys.executable, "-c", program, tmp_path / "first.json"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        worker = next(line for line in process.stdout if line.startswith("pid")).split()[1]
        process.send_signal(signal.SIGINT)
    assert not Path("/proc", worker).exists()
    report = read_report(tmp_path / "first.json")
    assert (report["passed"], report["complete"], len(report["results"])) == (False, False, 1)
