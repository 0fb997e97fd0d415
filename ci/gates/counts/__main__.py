"""Counts launches, host syncs, bytes moved and peak memory, patched beside stock.

It fails on a count that misses its target, or is worse than stock's without a reason. Nothing runs
on a device, and nothing is timed.
"""

import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase

import transformers

from prefillkit.bench.flags import Parser

from . import table
from .counter import Counts

_HEADS = "launches", "syncs", "MB moved", "peak MB"


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0 passed, 1 failed, 2 could not run."""
    parser = Parser(description=__doc__)
    parser.add_argument("--only", default="*", help="rows, such as 'v4/*decode/npu'")
    parser.add_argument(
        "--where", action="store_true", help="list our launches and syncs by function"
    )
    options = parser.parse_args(arguments)
    if not (rows := [row for row in table.ROWS if fnmatchcase(str(row), options.only)]):
        print(f"error: no row is like {options.only!r}", file=sys.stderr)
        return 2

    print("Each pair is prefillkit's count, and then stock's.\n")
    print(" " * 40 + "".join(f"{head:^20}" for head in _HEADS) + "reasons")
    failed, cited = 0, set[int]()
    for row in rows:
        ours, stock = row.count(True, options.where), row.count(False)
        faults, reasons = table.judged(row, ours, stock)
        numbers = [table.REASONS.index(each) + 1 for each in reasons]
        pairs = (f"{a:>9} {b:<10}" for a, b in zip(_cells(ours), _cells(stock), strict=True))
        print(f"{row!s:40}{''.join(pairs)}{', '.join(map(str, numbers))}".rstrip())
        for (kind, place), count in sorted((ours.places or {}).items()):
            print(f"{count:10} {kind} in {place}")
        for fault in faults:
            print(f"  FAILED: {fault}")
        failed, cited = failed + bool(faults), cited | set(numbers)
    print(*(f"\n{number}. {table.REASONS[number - 1].why}" for number in sorted(cited)), sep="")
    print(f"\n{len(rows) - failed} of {len(rows)} rows passed")
    return int(failed > 0)


def _cells(counts: Counts) -> list[str]:
    sizes = (f"{size / 1e6:,.{int(size < 1e8)}f}" for size in (counts.moved, counts.peak))
    return [f"{counts.launches:,}", f"{counts.syncs:,}", *sizes]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    sys.exit(main())
