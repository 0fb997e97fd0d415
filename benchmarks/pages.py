"""The docs' tables and plot, from the figures.

A page asks for a block with `<!-- figures: NAMES -->` and `<!-- /figures -->`, each on a line. The
names are the groups whose rows make its table, or else one of the README's summaries.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure as Canvas

from .figures import ROOT, Figure, Records, Row

PLOT = ROOT / "docs/prefill.png"
_BLOCK = re.compile(r"(?ms)^(<!-- figures: ([^\n]+) -->\n).*?^(<!-- /figures -->)$")
#: The rows of the README's plot, by group.
_PLOTTED = {"prefill-0.8B": "0.8B, 2,048 tokens", "prefill-27B": "27B, 2,048 tokens"}
#: Its table: the work and its baseline, then the group, the row and the column of its figure.
_HEADLINES = [
    ("`patch`, prefilling 16,384 tokens", "vLLM", "engines", "`patch`", "16,384 tokens"),
    ("The same, with int8", "vLLM", "engines", "`patch` and int8", "16,384 tokens"),
    ("vLLM with prefillkit, 16,384 tokens", "vLLM", "serving", "With prefillkit", "16,384 tokens"),
    ("A LoRA step", "transformers", "training", "LoRA, 2,048 tokens", "`patch`"),
    ("DeepSeek-V4 prefill", "transformers", "deepseek-v4", "Flash, 2,048 tokens", "`patch`"),
    ("Prefill on two ranks", "Two threads", "ranks", "The same", "Speed-up"),
]


def _rows(records: Records, groups: Sequence[str]) -> dict[str, dict[str, Any]]:
    """By name. Groups that have rows of the same name give them more columns."""
    rows: dict[str, dict[str, Any]] = {}
    for row in (row for group in groups for row in records[group]["rows"]):
        rows.setdefault(next(iter(row.values())), {}).update(row)
    return rows


def _table(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [columns, *([str(row.get(column, "")) for column in columns] for row in rows)]
    head, *body = (f"| {' | '.join(line)} |" for line in cells)
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def _chips(records: Records, groups: Sequence[str]) -> str:
    return " and ".join(dict.fromkeys(records[group]["chip"] for group in groups))


def _measured(records: Records, groups: Sequence[str]) -> str:
    by_run: dict[str, list[str]] = {}
    for group in groups:
        run = "{chip}, {date}, {commit}".format(**records[group])
        run += ", 1 round" * (records[group]["rounds"] == 1)
        by_run.setdefault(run, []).append(f"`{group}`")
    lines = (f"{', '.join(names)}: {run}." for run, names in by_run.items())
    return f"{_table(list(_rows(records, groups).values()))}\n\n{' '.join(lines)}"


def _gains(records: Records) -> str:
    small, large = (_rows(records, [group])[row]["`patch`"] for group, row in _PLOTTED.items())
    return (
        f"On two CPU threads, `patch` makes a prefill of 2,048 tokens **{small}** as fast at "
        f"Qwen3.5-0.8B's widths,\nand **{large}** at the 27B's, whose time goes mostly to matmuls."
    )


def _headline(records: Records) -> str:
    rows: list[Row] = [
        {"Work": work, "Beside": baseline, "Speed-up": _rows(records, [group])[row][column]}
        for work, baseline, group, row, column in _HEADLINES
    ]
    chips = _chips(records, [each[2] for each in _HEADLINES])
    method = "a few layers of random bf16 weights, at the widths of Qwen3.5-0.8B or V4-Flash"
    return f"{_table(rows)}\n\nThese are on two {chips} cores, with {method}."


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def filled(page: str, records: Records) -> str:
    def block(match: re.Match[str]) -> str:
        summary = {"gains": _gains, "headline": _headline}.get(match[2])
        text = summary(records) if summary else _measured(records, match[2].split())
        return f"{match[1]}{text}\n{match[3]}"

    return _BLOCK.sub(block, page)


def plotted(records: Records) -> tuple[str, dict[str, dict[str, Figure]]]:
    """The title, and the bars of each panel."""
    chips = _chips(records, [*_PLOTTED])
    title = f"Prefill speed, on four layers of random bf16 weights and two {chips} threads"
    panels = {}
    for group, name in _PLOTTED.items():
        row = _rows(records, [group])[name]
        bars = {"patch": row["`patch`"], "patch and quantize (int8)": row["With int8"]}
        panels[f"Qwen3.5-{name}"] = {"stock transformers": Figure(1, "x"), **bars}
    return title, panels


def _plot(records: Records) -> None:
    title, panels = plotted(records)
    canvas = Canvas(figsize=(8.4, 2.1), layout="constrained")
    row = canvas.subplots(1, len(panels), sharex=True, sharey=True)
    for axes, (name, bars) in zip(row, panels.items(), strict=True):
        drawn = axes.barh([*bars], [bar.value for bar in bars.values()], color=["0.7", "C0", "C1"])
        axes.bar_label(drawn, [*map(str, bars.values())], padding=3)
        axes.set(title=name, xticks=[])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    row[0].invert_yaxis()
    canvas.supxlabel(title, fontsize="small")
    # The test reads this, since pixels differ between releases of matplotlib.
    canvas.savefig(PLOT, dpi=110, metadata={"Description": repr((title, panels))})


def write(records: Records) -> None:
    for page, text in [(page, filled(page.read_text(), records)) for page in pages()]:
        page.write_text(text)
    _plot(records)
