"""Plots of a wheel's speed across releases."""

from collections.abc import Iterable, Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from packaging.version import Version

from .history import Speed, relative_times

#: For each panel, for each line in it, a figure for each release.
_Panels = Mapping[str, Mapping[str, Mapping[str, float]]]

_COLUMNS = 4
_MOST_LABELS = 6


def _once(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _grid(title: str, panels: _Panels, span: tuple[float, float]) -> Figure:
    """Every panel shows at least `span`, so that noise does not look like a change."""
    lines = _once(name for panel in panels.values() for name in panel)
    every = {release for panel in panels.values() for line in panel.values() for release in line}
    releases = sorted(every, key=Version)
    labelled = range(len(releases) - 1, -1, -len(releases) // _MOST_LABELS)
    rows = -(-len(panels) // _COLUMNS)
    figure = Figure(figsize=(9, 0.8 + 1.5 * rows), layout="constrained")
    figure.suptitle(title, fontsize=11)
    handles = {}
    for number, (workload, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, _COLUMNS, number)
        for name, line in panel.items():
            places, color = list(map(releases.index, line)), f"C{lines.index(name)}"
            (handles[name],) = axes.plot(places, list(line.values()), ".-", color=color)
        low, high = axes.get_ylim()
        axes.set(xlim=(-0.3, len(releases) - 0.7), ylim=(min(low, span[0]), max(high, span[1])))
        axes.set_title(workload, fontsize=9)
        axes.set_xticks(labelled, [releases[place] for place in labelled], rotation=30)
        axes.tick_params(labelsize=7)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
    if any(lines):
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(lines))
    return figure


def trends(releases: list[Speed]) -> list[Figure]:
    """`releases` are of one wheel, oldest first."""
    latest, figures = releases[-1], []
    if times := {name: {"": relative_times(releases, name)} for name in latest.time_over_previous}:
        title = (
            f"Time over {latest.release}'s, from each pair of releases in turns; lower is faster"
        )
        figures.append(_grid(title, times, (0.9, 1.1)))
    if len(releases) > 1:
        shares: dict[str, dict[str, dict[str, float]]] = {t.workload: {} for t in latest.timings}
        for speed in releases:
            for timing in (each for each in speed.timings if each.workload in shares):
                line = shares[timing.workload].setdefault(timing.target, {})
                line[speed.release] = timing.share_of_limit
        title = "Share of the machine's limit, on each release's own runner; higher is faster"
        figures.append(_grid(title, shares, (0, 0.1)))
    return figures
