"""The smaller accuracy cases on another machine's core wheel. All of Python runs under qemu."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace

from .accuracy import verdict_on
from .cases import Case, all_cases
from .command import gate_parser, run_gate
from .report import Verdict
from .targets import Target

#: The float64 references are emulated too, and the delta rule's take a step for each token.
_MOST_COST, _MOST_DELTA_COST = 100_000, 20_000
#: The convolution's matrix varies only sizes.
_MATRIX_STEP = 8


def affordable_cases() -> list[Case]:
    cases = [
        case
        for case in all_cases()
        if not case.large
        and "-far" not in case.name
        and case.cost <= (_MOST_DELTA_COST if "delta" in case.operator else _MOST_COST)
    ]
    matrix = [case for case in cases if "matrix" in case.name]
    return [case for case in cases if "matrix" not in case.name] + matrix[::_MATRIX_STEP]


def _gate(options: argparse.Namespace, levels: list[Target]) -> Verdict:
    targets = [replace(level, evidence="emulated") for level in levels]
    return verdict_on(affordable_cases(), targets, emulator=options.emulator)


def main(argv: Sequence[str] | None = None) -> int:
    parser = gate_parser(__doc__)
    parser.add_argument("--emulator", required=True, help="what runs this Python, for the report")
    return run_gate("emulated", _gate, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
