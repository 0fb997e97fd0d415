"""The command line that the gates share."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from prefillkit.bench.flags import Parser

from .report import GateError, Verdict, clear_report, require_installed, write_report
from .targets import Target, targets_named


def gate_parser(description: str | None, *, needs_wheel: bool = False) -> argparse.ArgumentParser:
    parser = Parser(description=description)
    parser.add_argument("--backend", default="cpu", help="cpu, cpu:LEVEL, cuda or ascend")
    parser.add_argument("--wheel", type=Path, required=needs_wheel, help="the installed wheel")
    parser.add_argument("--report", type=Path, help="where to write the JSON report")
    return parser


def run_gate(
    name: str,
    gate: Callable[[argparse.Namespace, list[Target]], Verdict],
    options: argparse.Namespace,
) -> int:
    """The exit status: 0 passed, 1 failed, 2 could not run."""
    try:
        if options.report:
            clear_report(options.report)
        if options.wheel:
            require_installed(options.wheel)
        passed, results, about = gate(options, targets_named(options.backend))
        if options.report:
            write_report(options.report, name, options.wheel, passed, results, **about)
        return 0 if passed else 1
    except (GateError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
