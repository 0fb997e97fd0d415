"""The gate reports of a release as one HTML page, with its plots inside it."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..gates.evidence import MEANINGS, Gated
from .history import Speed, earlier_speeds, leading_to, speeds
from .trends import trends
from .upload import Release

Report = dict[str, Any]

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: 1em 0 }
th, td { text-align: left; padding: .15em 1.2em .15em 0; border-bottom: 1px solid #ddd }
img { max-width: 100% }
"""


def _tag(name: str, text: object) -> str:
    return f"<{name}>{escape(str(text))}</{name}>"


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["".join(_tag("th", name) for name in columns)]
    lines += ("".join(_tag("td", cell) for cell in row) for row in rows)
    return "<table>" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"


def _axes(rows: int, label: str) -> Axes:
    axes = Figure(figsize=(8, 1.2 + 0.28 * rows), layout="constrained").add_subplot()
    axes.set(xlabel=label, ylim=(rows - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _picture(figure: Figure, description: str) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    data = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{data}">'


def _image(axes: Axes) -> str:
    assert isinstance(axes.figure, Figure)
    return _picture(axes.figure, axes.get_xlabel())


def _checks(report: Report) -> Iterator[str]:
    yield _table(("check", "result"), ((r["check"], r["detail"]) for r in report["results"]))


def _accuracy(report: Report) -> Iterator[str]:
    groups = defaultdict(list)
    for result in report["results"]:
        groups[f"{result['operator']} on {result['target']}"].append(result)
    names = sorted(groups)
    statuses = ("passed", "refused")
    counts = ((n, *(sum(r["status"] == s for r in groups[n]) for s in statuses)) for n in names)
    yield _table(("cases", *statuses), counts)
    axes = _axes(len(names), "worst error, as a share of the tolerance")
    axes.barh(names, [max(r["share_of_tolerance"] or 0 for r in groups[n]) for n in names])
    axes.axvline(1, color="C3")
    yield _image(axes)


def _calls(calls: Sequence[dict[str, Any]]) -> Iterator[str]:
    row = ("{workload}", "{microseconds:.1f}", "{times_add:.1f}x", "{ceiling}x")
    cells = ([cell.format(**call) for cell in row] for call in calls)
    yield _table(("tiny call", "us", "vs torch.add", "ceiling"), cells)
    names = [call["workload"] for call in calls]
    axes = _axes(len(calls), "a tiny call's time, over torch.add's; a mark is the ceiling")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.barh(names, [call["times_add"] for call in calls])
    axes.plot([call["ceiling"] for call in calls], names, "|", color="C3", markersize=14)
    yield _image(axes)


def _speed(report: Report) -> Iterator[str]:
    for target in report["evidence"]:
        results = [result for result in report["results"] if result["target"] == target]
        names = [result["workload"] for result in results]
        axes = _axes(len(names), f"{target}: share of the machine's limit; a mark is the floor")
        bars = axes.barh(names, [result["share_of_limit"] for result in results])
        labels = ["{milliseconds:.2f} ms, {speedup:.1f}x torch".format(**r) for r in results]
        axes.bar_label(bars, labels, padding=6)
        axes.plot([result["floor"] for result in results], names, "|", color="C3", markersize=14)
        axes.margins(x=0.35)
        yield _image(axes)
    if calls := report.get("calls"):
        yield from _calls(calls)


def _regression(report: Report) -> Iterator[str]:
    results = report["results"]
    if not results:
        yield _tag("p", "No previous release. Speed: not applicable. Same results: not applicable.")
        return
    yield _tag("p", f"Against {report['previous']}. Same results: {report['same_results']}.")
    if lacking := report.get("not_applicable"):
        yield _tag(
            "p", f"Not applicable, as the previous release lacks them: {', '.join(lacking)}."
        )
    label = "time, as a share of the previous release's, with its interval; a mark is the limit"
    axes = _axes(len(results), label)
    for result in results:
        axes.plot([result["low"], result["high"]], [result["workload"]] * 2, color="C0")
        axes.plot(result["ratio"], result["workload"], "o", color="C0")
        limit = result.get("limit", report["limit"])
        axes.plot(limit, result["workload"], "|", color="C3", markersize=14)
    axes.axvline(1, color="grey")
    yield _image(axes)


_SECTIONS = {
    "audit": _checks,
    "install": _checks,
    "accuracy": _accuracy,
    "emulated": _accuracy,
    "speed": _speed,
    "regression": _regression,
}


def _wheel(gated: Gated) -> Iterator[str]:
    yield _tag("h2", gated.wheel.label)
    yield _tag("p", f"{gated.wheel.path.name} {MEANINGS[gated.evidence]}.")
    for gate, report in gated.reports.items():
        yield _tag("h3", gate)
        facts = (f"{key} {value}" for key, value in report["environment"].items() if value)
        yield _tag("p", f"Passed at {report['created']}; {', '.join(facts)}.")
        yield from _SECTIONS[report["gate"]](report)


def _across_releases(speed: Speed, earlier: list[Speed]) -> Iterator[str]:
    yield _tag("h2", f"{speed.variant} {speed.machine} across releases")
    figures = trends(leading_to(speed, earlier))
    yield from (_picture(figure, figure.get_suptitle()) for figure in figures)
    if not figures:
        yield _tag("p", "No earlier release's speed is at hand.")


def report_page(release: Release) -> str:
    earlier = earlier_speeds(release.sdist.parent)
    title = f"Gates of prefillkit {release.source.version}"
    overview = (
        (each.wheel.label, each.evidence, ", ".join(each.reports)) for each in release.wheels
    )
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        _tag("title", title),
        f"<style>{_STYLE}</style>",
        _tag("h1", title),
        _table(("wheel", "evidence", "gates passed"), overview),
        *(_tag("p", warning) for warning in release.warnings),
        *(part for each in release.wheels for part in _wheel(each)),
        *(part for speed in speeds(release) for part in _across_releases(speed, earlier)),
    ]
    return "\n".join(parts) + "\n</html>\n"
