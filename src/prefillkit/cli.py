"""The `prefillkit` command."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import prefillkit

from .bench.command import bench
from .bench.flags import Parser, count_up_to
from .doctor import doctor

#: Far more threads than cores can exhaust the process's limits, and OpenMP then aborts.
_MOST_THREADS = max(256, os.cpu_count() or 0)


def _parser() -> Parser:
    parser = Parser(prog="prefillkit", description=prefillkit.__doc__)
    parser.add_argument("--version", action="version", version=prefillkit.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say which backends are in use, and what is missing")
    timing = commands.add_parser("bench", help="time the CPU operators on this machine")
    timing.add_argument("--all", action="store_true", help="time every shape, not one an operator")
    timing.add_argument(
        "--threads",
        type=count_up_to(_MOST_THREADS),
        help=f"at most {_MOST_THREADS}; torch's own count by default",
    )
    timing.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    timing.add_argument("--plot", type=Path, metavar="FILE", help="draw them to a PNG, SVG or PDF")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if options.command == "doctor":
        return 0 if doctor() else 1
    if options.threads:
        torch.set_num_threads(options.threads)
    try:
        bench(every_shape=options.all, json_path=options.json, plot_path=options.plot)
    except (ValueError, OSError) as error:
        print(f"prefillkit: error: {error}", file=sys.stderr)
        return 2
    return 0
