"""A CANN wheel in an image that holds CANN: it loads, and a few cases pass on the simulator."""

import argparse
import sys
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from ci.emulators.cann.container import CHIP, simulated_npu

from .accuracy import verdict_on
from .cases import Case, all_cases
from .command import gate_parser, run_gate
from .report import Verdict
from .targets import Target

#: The simulator counts cycles, a few thousand of them a second.
_MOST_COST = 20_000
_CASES_AN_OPERATOR = 2


def few_cases() -> list[Case]:
    """Of each operator that Ascend must serve, the largest cases that the simulator can afford."""
    served = [
        case
        for case in all_cases()
        if case.is_for("ascend")
        and not case.operator.endswith("_backward")
        and not case.large
        and "-far" not in case.name
        and case.cost <= _MOST_COST
    ]
    ordered = sorted(served, key=attrgetter("operator", "cost"))
    groups = (list(group) for _, group in groupby(ordered, attrgetter("operator")))
    return [case for group in groups for case in group[-_CASES_AN_OPERATOR:]]


def _gate(options: argparse.Namespace, _: list[Target]) -> Verdict:
    with simulated_npu(options.wheel, options.image) as npu:
        target = Target.emulated(f"ascend:{CHIP}", npu)
        return verdict_on(few_cases(), [target], emulator=f"msprof op simulator of {options.image}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = gate_parser(__doc__, needs_wheel=True)
    parser.add_argument("--image", required=True, help="a Docker image that holds CANN")
    return run_gate("emulated", _gate, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
