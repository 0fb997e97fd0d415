"""A CANN wheel in an image that holds CANN: it loads, and a few cases pass on the simulator."""

import sys
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import torch

from ci.emulators.cann.container import CHIP, simulated_npu

from .accuracy import run_and_report
from .cases import Case, all_cases
from .command import gate_parser, run_gate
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


def main(argv: Sequence[str] | None = None) -> int:
    parser = gate_parser(__doc__)
    parser.add_argument("--image", required=True, help="a Docker image that holds CANN")
    options = parser.parse_args(argv)
    if not options.wheel:
        parser.error("--wheel is required")

    def gate(_: list[Target]) -> bool:
        with simulated_npu(options.wheel, options.image) as npu:
            target = Target(f"ascend:{CHIP}", npu, torch.device("cpu"), "emulated")
            emulator = f"msprof op simulator of {options.image}"
            return run_and_report("emulated", options, few_cases(), [target], True, emulator)

    return run_gate(options, gate)


if __name__ == "__main__":
    sys.exit(main())
