"""The gate reports of a release as one HTML page, with its plots inside it."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, Template
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..gates.evidence import MEANINGS
from .history import earlier_speeds, leading_to, speeds
from .trends import trends
from .upload import Release

Row = dict[str, Any]


def _axes(rows: int, label: str) -> Axes:
    axes = Figure(figsize=(8, 1.2 + 0.28 * rows), layout="constrained").add_subplot()
    axes.set(xlabel=label, ylim=(rows - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _mark(axes: Axes, places: list[float], names: list[str]) -> None:
    axes.plot(places, names, "|", color="C3", markersize=14)


def _groups(results: list[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for result in results:
        groups[f"{result['operator']} on {result['target']}"].append(result)
    return dict(sorted(groups.items()))


def _counts(results: list[Row]) -> Iterator[list[object]]:
    for name, group in _groups(results).items():
        statuses = [result["status"] for result in group]
        yield [name, statuses.count("passed"), statuses.count("refused")]


def _accuracy(report: Row) -> Iterator[Axes]:
    groups = _groups(report["results"])
    axes = _axes(len(groups), "worst error, as a share of the tolerance")
    axes.barh(list(groups), [max(r["share_of_tolerance"] or 0 for r in g) for g in groups.values()])
    axes.axvline(1, color="C3")
    yield axes


def _speed(report: Row) -> Iterator[Axes]:
    if calls := report.get("calls"):
        names = [call["workload"] for call in calls]
        axes = _axes(len(calls), "a tiny call's time, over torch.add's; a mark is the ceiling")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.barh(names, [call["times_add"] for call in calls])
        _mark(axes, [call["ceiling"] for call in calls], names)
        yield axes
    for target in report["evidence"]:
        results = [result for result in report["results"] if result["target"] == target]
        names = [result["workload"] for result in results]
        axes = _axes(len(names), f"{target}: share of the machine's limit; a mark is the floor")
        bars = axes.barh(names, [result["share_of_limit"] for result in results])
        labels = ["{milliseconds:.2f} ms, {speedup:.1f}x torch".format(**r) for r in results]
        axes.bar_label(bars, labels, padding=6)
        _mark(axes, [result["floor"] for result in results], names)
        axes.margins(x=0.35)
        yield axes


def _regression(report: Row) -> Iterator[Axes]:
    label = "time, as a share of the previous release's, with its interval; a mark is the limit"
    axes = _axes(len(report["results"]), label)
    for result in report["results"]:
        axes.plot([result["low"], result["high"]], [result["workload"]] * 2, color="C0")
        axes.plot(result["ratio"], result["workload"], "o", color="C0")
        _mark(axes, [result.get("limit", report["limit"])], [result["workload"]])
    axes.axvline(1, color="grey")
    yield axes


_PLOTS = {"accuracy": _accuracy, "emulated": _accuracy, "speed": _speed, "regression": _regression}


def _plots(report: Row) -> list[object]:
    draw = _PLOTS.get(report["gate"])
    return [axes.figure for axes in draw(report)] if draw and report["results"] else []


def _png(figure: Figure) -> str:
    figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def template() -> Template:
    jinja = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    jinja.filters |= {"counts": _counts, "plots": _plots, "png": _png}
    jinja.filters["cells"] = lambda rows, *cells: [[c.format(**row) for c in cells] for row in rows]
    return jinja.get_template("report.html")


def report_page(release: Release) -> str:
    earlier = earlier_speeds(release.sdist.parent)
    overview = [(e.wheel.label, e.evidence, ", ".join(e.reports)) for e in release.wheels]
    history = [(speed, trends(leading_to(speed, earlier))) for speed in speeds(release)]
    page = template().render(release=release, overview=overview, history=history, meanings=MEANINGS)
    return page.lstrip()
