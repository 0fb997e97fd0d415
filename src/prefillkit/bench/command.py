"""`prefillkit bench`."""

import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Column, Table

import prefillkit
from prefillkit.ops.runtime.library.cpu import CpuBackend

from .flags import PLOT_SUFFIXES, check_output
from .measure import Measurement, Overhead, measure, measure_overhead
from .shapes import Use, build, names_for
from .timing import warm_heap

_FORMAT, _VERSION = "prefillkit-bench", 1
_ROUNDS = 21
MACHINE = "{cpu}, {isa}, threads: {threads}"


def cpu_model() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def check_outputs(json_path: Path | None, plot_path: Path | None) -> None:
    """Fail before measuring, not after."""
    if json_path:
        check_output(json_path)
    if plot_path:
        check_output(plot_path, PLOT_SUFFIXES)
        if not find_spec("matplotlib"):
            raise ValueError("--plot needs matplotlib. Run: pip install matplotlib")


def describe_machine() -> dict[str, object]:
    return {"cpu": cpu_model(), "isa": CpuBackend().isa, "threads": torch.get_num_threads()}


def write_report(path: Path, format: str, content: Mapping[str, object]) -> None:
    versions = {"prefillkit": prefillkit.__version__, "torch": str(torch.__version__)}
    report = {"format": format, "version": _VERSION, **versions, **describe_machine(), **content}
    path.write_text(json.dumps(report, indent=1) + "\n")


def _table(title: str, results: Sequence[Measurement]) -> Table:
    table = Table(
        Column("workload", no_wrap=True),
        *("ms", "vs plain torch", "share of limit", "limit"),
        title=title,
        caption="A limit is timed with torch's own kernels, so a faster one passes 100%."
        if any(r.share_of_limit > 1 for r in results)
        else None,
    )
    for r in results:
        cells = f"{r.milliseconds:.2f}", f"{r.speedup:.1f}x", f"{r.share_of_limit:.0%}"
        table.add_row(r.workload, *cells, r.limit)
    return table


def _overhead_table(calls: Sequence[Overhead]) -> Table:
    table = Table("workload", "us", "vs torch.add", title="Call overhead")
    for call in calls:
        table.add_row(call.workload, f"{call.microseconds:.1f}", f"{call.times_add:.1f}x")
    return table


def bench(*, every_shape: bool, json_path: Path | None, plot_path: Path | None) -> None:
    check_outputs(json_path, plot_path)
    warm_heap()
    console, device = Console(), torch.device("cpu")
    title = MACHINE.format(**describe_machine())
    names = names_for(Use.TIMED if every_shape else Use.HEADLINE)
    results = []
    for name in names:
        with console.status(f"Timing {name}"):
            results.append(measure(name, build(name, device), device, _ROUNDS))
    # Without a spinner, whose thread would take turns with the calls.
    calls = [measure_overhead(name, build(name, device), _ROUNDS) for name in names_for(Use.TINY)]
    console.print(_table(title, results), _overhead_table(calls))

    if json_path:
        content = {"results": list(map(asdict, results)), "calls": list(map(asdict, calls))}
        write_report(json_path, _FORMAT, content)
    if plot_path:
        from .plot import plot_bars

        panels = {
            "speed-up over plain torch": ([r.speedup for r in results], "{:.1f}x"),
            "share of the machine's limit": ([r.share_of_limit for r in results], "{:.0%}"),
        }
        plot_bars(plot_path, title, names, panels)
