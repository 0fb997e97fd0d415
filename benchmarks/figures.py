"""figures.json, which holds every measured figure in the docs. Only the groups write it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
FILE = ROOT / "benchmarks/figures.json"
#: Four layers of Qwen3.5 at each size's widths: three of linear attention, and a full one.
CONFIGS = ROOT / "benchmarks/configs"
THREADS = 2


class Figure(NamedTuple):
    value: float
    #: "s", "x" for a speed-up, "share" of a whole, "bytes", or "nats".
    unit: str

    def __str__(self) -> str:
        value = self.value
        if self.unit == "s":
            scale, unit = (1, "s") if value >= 1 else (1e3, "ms") if value >= 1e-4 else (1e6, "us")
            return f"{value * scale:.{int(value * scale < 10)}f} {unit}"
        if self.unit == "x":
            return f"{value:.{(value < 10) + (value < 2)}f}x"
        if self.unit == "bytes":
            return f"{value / 2**20:,.{int(value < 10 * 2**20)}f} MiB"
        return format(value, {"share": ".0%", "nats": ".4f"}[self.unit])


#: By the headings of their columns. The first cell names the row.
Row = dict[str, str | Figure]
#: By group: its `rows`, and the command, chip, date, commit and packages that measured them.
Records = dict[str, dict[str, Any]]


def load() -> Records:
    def decode(entry: dict[str, Any]) -> Any:
        return Figure(**entry) if entry.keys() == {*Figure._fields} else entry

    records: Records = json.loads(FILE.read_text(), object_hook=decode)
    return records


def save(records: Records) -> None:
    def encode(cell: str | Figure) -> object:
        if isinstance(cell, str):
            return cell
        return {"value": float(f"{cell.value:.4g}"), "unit": cell.unit}

    plain = {
        name: record | {"rows": [{k: encode(v) for k, v in row.items()} for row in record["rows"]]}
        for name, record in sorted(records.items())
    }
    unfinished = FILE.with_suffix(".unfinished")
    unfinished.write_text(json.dumps(plain, indent=1, allow_nan=False) + "\n")
    unfinished.replace(FILE)
