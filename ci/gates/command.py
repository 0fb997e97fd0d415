"""The command line that the gates share."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from prefillkit.bench.flags import Parser

from .report import GateError, clear_report, require_installed
from .targets import Target, targets_named


def gate_parser(description: str | None) -> argparse.ArgumentParser:
    parser = Parser(description=description)
    parser.add_argument("--backend", default="cpu", help="cpu, cpu:LEVEL, cuda or ascend")
    parser.add_argument("--wheel", type=Path, help="the installed wheel to bind the report to")
    parser.add_argument("--report", type=Path, help="where to write the JSON report")
    return parser


def run_gate(options: argparse.Namespace, gate: Callable[[list[Target]], bool]) -> int:
    """The exit status: 0 passed, 1 failed, 2 could not run."""
    try:
        if options.report:
            clear_report(options.report)
        if options.wheel:
            require_installed(options.wheel)
        return 0 if gate(targets_named(options.backend)) else 1
    except (GateError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
