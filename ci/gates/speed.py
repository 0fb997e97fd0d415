"""The speed gate: each workload's share of the machine's limit, against a committed floor."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from prefillkit.bench import workloads
from prefillkit.bench.measure import Measurement, measure
from prefillkit.bench.timing import set_up_gate, time_in_turns

from .cases import Feature
from .command import gate_parser, run_gate
from .floors import FLOORS, Floors
from .report import GateError, write_report
from .targets import MAY_REFUSE, Target

_ROUNDS = 9
#: A single one can be several times too slow, and flatter the reported speed-up.
_PLAIN_ROUNDS = 3
#: A burst of other work can spoil one measurement, but it cannot make a slow kernel fast.
_ATTEMPTS = 3


@dataclass(frozen=True)
class Result(Measurement):
    target: str
    floor: float | None
    floor_source: str | None
    passed: bool


def judge(
    name: str, workload: workloads.Workload, plain_seconds: float, target: Target, floors: Floors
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


def print_results(results: Sequence[Result]) -> None:
    columns = ("target", "workload", "ms", "vs plain torch", "share of limit", "floor", "")
    table = Table(*columns, title="Speed")
    for r in sorted(results, key=lambda result: result.target):
        figures = f"{r.milliseconds:.2f}", f"{r.speedup:.1f}x", f"{r.share_of_limit:.1%}"
        verdict = "passed" if r.passed else "[red]FAILED"
        table.add_row(r.target, r.workload, *figures, _floor_label(r), verdict)
    Console(width=max(Console().width, 120)).print(table)


def main(argv: Sequence[str] | None = None) -> int:
    parser = gate_parser(__doc__)
    parser.add_argument("--only", default="*", metavar="GLOB", help="time only these workloads")
    parser.add_argument("--floors", type=Path, default=FLOORS)
    options = parser.parse_args(argv)

    def gate(targets: list[Target]) -> bool:
        floors = Floors(options.floors)
        no_fp8 = Feature.FP8 in MAY_REFUSE[targets[0].backend.name]
        served = [name for name in workloads.SHAPES if not (no_fp8 and name.startswith("quant/"))]
        names = [name for name in served if fnmatchcase(name, options.only)]
        if not names:
            raise GateError(f"no workload matches {options.only!r}")
        results = []
        for name in names:
            print(f"speed: {name}", file=sys.stderr, flush=True)
            device = targets[0].device
            workload = workloads.build(name, device)
            # Once for all levels and attempts: it is slow, and only reported.
            plain = time_in_turns({"plain": workload.plain}, _PLAIN_ROUNDS, device).median("plain")
            results += [judge(name, workload, plain, target, floors) for target in targets]
        print_results(results)
        passed = all(result.passed for result in results)
        if options.report:
            write_report(
                options.report,
                "speed",
                options.wheel,
                passed,
                [asdict(result) for result in results],
                complete=names == served,
                evidence={target.name: target.evidence for target in targets},
                threads=torch.get_num_threads(),
            )
        return passed

    return run_gate(options, gate)


if __name__ == "__main__":
    set_up_gate()
    sys.exit(main())
