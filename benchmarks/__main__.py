"""Measure groups of figures again, and write the docs' tables and plot from figures.json."""

import subprocess
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

from prefillkit.bench.flags import Parser, count_up_to

from . import figures, pages, targets
from .groups import GROUPS
from .record import record


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=figures.ROOT, text=True).strip()


def _commit() -> str:
    """It is marked if the code that runs is not that commit's."""
    written = (f":(exclude){path}" for path in ("docs", "*.md", figures.FILE))
    changes = _git("status", "--porcelain", "--", ".", *written)
    return _git("rev-parse", "--short=7", "HEAD") + "+changes" * bool(changes)


def _in_fresh_process(group: str, rounds: int) -> dict[str, Any]:
    """Groups set the heap, the threads and the cores as they need them."""
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(record, group, rounds, _commit()).result()


def measure(groups: list[str], rounds: int) -> list[str]:
    """Each is saved as it ends. One that fails keeps its old figures, and is returned."""
    failed = []
    for group in groups:
        start = time.monotonic()
        try:
            result = _in_fresh_process(group, rounds)
        except Exception:
            traceback.print_exc()
            failed.append(group)
        else:
            figures.save(figures.load() | {group: result})
        print(f"{group} took {time.monotonic() - start:.0f} s", flush=True)
    return failed


def main() -> None:
    parser = Parser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("write", help="only write the docs")
    again = commands.add_parser("measure", help=f"any of these groups: {', '.join(GROUPS)}")
    again.add_argument("groups", nargs="+", choices=GROUPS, metavar="GROUP")
    again.add_argument("--rounds", type=count_up_to(1000), default=3)
    options = parser.parse_args()
    groups = options.groups if options.command == "measure" else []
    failed = measure(groups, options.rounds) if groups else []
    pages.write(records := figures.load())
    faults = [f"{group} failed, and keeps its old figures" for group in failed]
    faults += targets.misses(records, [group for group in groups if group not in failed])
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
