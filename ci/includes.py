"""Includes point one way: an operator to itself and the runtime, and the runtime to itself.

Only ops/composite may include several operators, and of each only its abi.h.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_SUFFIXES = (".h", ".hpp", ".c", ".cpp", ".cu", ".cuh")
_INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def _included(name: str, source: Path, ops: Path) -> Path | None:
    """None for a header of the system or of a toolkit."""
    candidates = ((folder / name).resolve() for folder in (source.parent, ops, ops.parent))
    return next((path for path in candidates if path.is_file()), None)


def wrong_includes(ops: Path) -> Iterator[str]:
    ops = ops.resolve()
    if not (sources := sorted(path for path in ops.rglob("*") if path.suffix in _SUFFIXES)):
        yield f"{ops} has no sources"
    for source in sources:
        folders = dict.fromkeys((source.relative_to(ops).parts[0], "runtime"))
        allowed, expected = [ops / name for name in folders], " or ".join(folders)
        if "composite" in folders:
            allowed += ops.glob("*/abi.h")
            expected += ", or an operator's abi.h"
        for number, line in enumerate(source.read_text(encoding="utf-8").splitlines(), 1):
            found = _INCLUDE.match(line)
            path = _included(found[1], source, ops) if found else None
            if found and path and not any(map(path.is_relative_to, allowed)):
                place = f"{source.relative_to(ops.parent)}:{number}"
                yield f"{place} includes {found[1]}, expected only {expected}"


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    sys.exit("\n".join(wrong_includes(Path("ops"))) or None)
