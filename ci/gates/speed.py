"""The speed gate: each workload's share of the machine's limit, and each call's overhead."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from prefillkit.bench.measure import Measurement, Overhead, measure, measure_overhead
from prefillkit.bench.shapes import Use, build
from prefillkit.bench.timing import set_up_gate, time_in_turns
from prefillkit.ops.runtime.gating.workload import Workload

from .command import gate_parser, run_gate
from .floors import Floors, FloorsFile
from .report import GateError, Verdict
from .targets import Target, workloads_for

_ROUNDS = 9
#: A single one can be several times too slow, and flatter the reported speed-up.
_PLAIN_ROUNDS = 3
#: A burst of other work can spoil one measurement, but it cannot make a slow kernel fast.
_ATTEMPTS = 3
#: The most that a tiny call may take, in tiny calls of `torch.add`.
MOST_OVERHEAD = 15


@dataclass(frozen=True)
class Result(Measurement):
    target: str
    floor: float | None
    floor_source: str | None
    passed: bool


@dataclass(frozen=True)
class CallResult(Overhead):
    target: str
    ceiling: float
    passed: bool


def judge_call(name: str, target: Target) -> CallResult:
    workload = build(name, target.device)
    for _ in range(_ATTEMPTS):
        with target.running():
            measured = measure_overhead(name, workload, _ROUNDS)
        if passed := measured.times_add <= MOST_OVERHEAD:
            break
    return CallResult(**asdict(measured), target=target.name, ceiling=MOST_OVERHEAD, passed=passed)


def judge(
    name: str, workload: Workload, plain_seconds: float, target: Target, floors: Floors
) -> Result:
    floor = floors.find(target.name, name)
    for _ in range(_ATTEMPTS):
        with target.running():
            measured = measure(name, workload, target.device, _ROUNDS, plain_seconds)
        if floor is None or measured.share_of_limit >= floor.share:
            break
    return Result(
        **asdict(measured),
        target=target.name,
        floor=floor.share if floor else None,
        floor_source=floor.source if floor else None,
        passed=floor is not None and measured.share_of_limit >= floor.share,
    )


def _floor_label(result: Result) -> str:
    if result.floor is None:
        return "missing"
    borrowed = f" ({result.floor_source}'s)" if result.floor_source != result.target else ""
    return f"{result.floor:.1%}{borrowed}"


def _verdict(passed: bool) -> str:
    return "passed" if passed else "[red]FAILED"


def print_results(results: Sequence[Result], calls: Sequence[CallResult]) -> None:
    columns = ("target", "workload", "ms", "vs plain torch", "share of limit", "floor", "")
    speeds = Table(*columns, title="Speed")
    for r in sorted(results, key=lambda result: result.target):
        figures = f"{r.milliseconds:.2f}", f"{r.speedup:.1f}x", f"{r.share_of_limit:.1%}"
        speeds.add_row(r.target, r.workload, *figures, _floor_label(r), _verdict(r.passed))
    columns_of_calls = ("target", "workload", "us", "vs torch.add", "ceiling", "")
    overheads = Table(*columns_of_calls, title="Call overhead")
    for c in calls:
        figures = f"{c.microseconds:.1f}", f"{c.times_add:.1f}x", f"{c.ceiling}x"
        overheads.add_row(c.target, c.workload, *figures, _verdict(c.passed))
    Console(width=max(Console().width, 120)).print(*(t for t in (speeds, overheads) if t.rows))


def _judge_all(name: str, targets: Sequence[Target], floors: Floors) -> list[Result]:
    print(f"speed: {name}", file=sys.stderr, flush=True)
    device = targets[0].device
    workload = build(name, device)
    # Once for all levels and attempts: it is slow, and only reported.
    plain = time_in_turns({"plain": workload.plain}, _PLAIN_ROUNDS, device).median("plain")
    gated = (target for target in targets if floors.gates(target.name, name))
    return [judge(name, workload, plain, target, floors) for target in gated]


def _gate(options: argparse.Namespace, targets: list[Target]) -> Verdict:
    floors = FloorsFile(options.floors) if options.floors else Floors()
    backend = targets[0].backend.name
    timed = workloads_for(backend, Use.TIMED)
    timed = [name for name in timed if any(floors.gates(t.name, name) for t in targets)]
    # On a device, a tiny call's time would be that of its queue and not of its overhead.
    tiny = workloads_for(backend, Use.TINY) if backend == "cpu" and floors.gates_calls else []
    chosen = [name for name in (*timed, *tiny) if fnmatchcase(name, options.only)]
    if not chosen:
        raise GateError(f"no workload matches {options.only!r}")
    results = [r for name in timed if name in chosen for r in _judge_all(name, targets, floors)]
    # The overhead is in Python, and so the same on every level.
    calls = [judge_call(name, targets[0]) for name in tiny if name in chosen]
    print_results(results, calls)
    passed = all(result.passed for result in results) and all(call.passed for call in calls)
    about = {
        "complete": chosen == [*timed, *tiny],
        "evidence": {target.name: target.evidence for target in targets},
        "threads": torch.get_num_threads(),
        "calls": [asdict(call) for call in calls],
    }
    return Verdict(passed, [asdict(result) for result in results], about)


def main(argv: Sequence[str] | None = None) -> int:
    parser = gate_parser(__doc__)
    parser.add_argument("--only", default="*", metavar="GLOB", help="time only these workloads")
    parser.add_argument("--floors", type=Path, help="a file of floors, in place of the operators'")
    return run_gate("speed", _gate, parser.parse_args(argv))


if __name__ == "__main__":
    set_up_gate()
    sys.exit(main())
