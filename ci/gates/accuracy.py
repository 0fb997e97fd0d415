"""The accuracy gate: every shared case against float64, on a backend picked by name."""

import argparse
import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase

from prefillkit.bench.timing import warm_heap
from prefillkit.ops.runtime.gating.case import Trial

from .cases import Case, Mismatch, all_cases
from .command import gate_parser, run_gate
from .report import GateError, Verdict
from .targets import Target

_PROGRESS_STEPS = 10


@dataclass(frozen=True)
class Result:
    case: str
    operator: str
    target: str
    #: "passed", "failed", or "refused" as the operator declares.
    status: str
    share_of_tolerance: float | None = None
    detail: str = ""


def judge(case: Case, trial: Trial, target: Target) -> Result:
    names = case.name, case.operator, target.name
    declared = target.takes(case)
    try:
        with target.running():
            share = trial(target.device)
    except ValueError as error:
        return Result(*names, "failed" if declared else "refused", detail=str(error))
    except (Mismatch, GateError, RuntimeError) as error:
        return Result(*names, "failed", detail=str(error))
    if not declared:
        return Result(*names, "failed", detail="the backend took a call that is not declared")
    if not math.isfinite(share):
        return Result(*names, "failed", detail="a result is NaN or infinite")
    if share > 1:
        return Result(*names, "failed", share, f"the error is {share:.3g} times the tolerance")
    return Result(*names, "passed", share)


def run_cases(cases: Sequence[Case], targets: Sequence[Target]) -> Iterator[Result]:
    for done, case in enumerate(cases, 1):
        trial = case.prepare()
        yield from (judge(case, trial, target) for target in targets)
        del trial
        if done * _PROGRESS_STEPS % len(cases) < _PROGRESS_STEPS and len(cases) > _PROGRESS_STEPS:
            print(f"accuracy: {done} of {len(cases)} cases", file=sys.stderr, flush=True)


def print_results(results: Sequence[Result]) -> None:
    # Imported late, so that cases also run on a GPU machine that has nothing but torch.
    from rich.console import Console
    from rich.markup import escape
    from rich.table import Table

    groups = defaultdict(list)
    for result in results:
        groups[result.target, result.operator].append(result)
    statuses = ("passed", "failed", "refused")
    table = Table("target", "operator", *statuses, "worst error / tolerance", title="Accuracy")
    for names, group in sorted(groups.items()):
        counts = (sum(result.status == status for result in group) for status in statuses)
        worst = max(result.share_of_tolerance or 0 for result in group)
        table.add_row(*names, *map(str, counts), f"{worst:.2f}")
    console = Console(width=max(Console().width, 110))
    console.print(table)
    for result in results:
        if result.status == "failed":
            console.print(
                f"[red]FAILED[/] {result.case} on {result.target}: {escape(result.detail)}"
            )


def verdict_on(cases: Sequence[Case], targets: Sequence[Target], **about: object) -> Verdict:
    results = list(run_cases(cases, targets))
    print_results(results)
    statuses = {result.status for result in results}
    about["evidence"] = {target.name: target.evidence for target in targets}
    passed = "passed" in statuses and "failed" not in statuses
    return Verdict(passed, [asdict(result) for result in results], about)


def _gate(options: argparse.Namespace, targets: list[Target]) -> Verdict:
    known = all_cases()
    named = (case for case in known if fnmatchcase(case.name, options.only))
    if not (cases := [case for case in named if not (options.quick and case.large)]):
        raise GateError(f"no case matches {options.only!r}")
    return verdict_on(cases, targets, complete=len(cases) == len(known))


def main(argv: Sequence[str] | None = None) -> int:
    parser = gate_parser(__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the large cases")
    parser.add_argument("--only", default="*", metavar="GLOB", help="run only the cases named so")
    return run_gate("accuracy", _gate, parser.parse_args(argv))


if __name__ == "__main__":
    warm_heap()
    sys.exit(main())
