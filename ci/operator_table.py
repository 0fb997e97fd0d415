"""Writes the docs' table of operators by backend, from the operators' own declarations."""

import re
from collections.abc import Iterator
from pathlib import Path

from prefillkit import ops
from prefillkit.ops.runtime.pytorch.entry_point import entry_points

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
_BLOCK = re.compile(r"(Written by `python -m ci\.operator_table`[^\n]*\n).*?^$", re.M | re.S)
_HEADINGS = {"cuda": "CUDA plugin", "triton": "CUDA, with Triton", "ascend": "Ascend plugin"}


def _rows() -> Iterator[str]:
    entries = entry_points()
    declared = {backend for entry in entries.values() for backend in entry.takes} - {"cpu"}
    backends = sorted(declared, key=list(_HEADINGS).index)
    yield f"| Operator | {' | '.join(_HEADINGS[backend] for backend in backends)} |"
    yield "|---" * (1 + len(backends)) + "|"
    # Public operators first. A private one that only the CPU has would be a row of dashes.
    for name in sorted(entries, key=lambda name: name not in ops.__all__):
        takes = entries[name].takes
        if name in ops.__all__ or len(takes) > 1:
            yield f"| `{name}` | {' | '.join(str(takes.get(each, '-')) for each in backends)} |"


def written_page() -> str:
    """What the page should hold. The table runs from its notice to the next empty line."""
    table = "".join(f"{row}\n" for row in _rows())
    return _BLOCK.sub(lambda found: found[1] + table, PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(written_page(), encoding="utf-8")
