"""`prefillkit bench`."""

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Column, Table

import prefillkit
from prefillkit.ops.runtime.cpu import CpuBackend

from . import workloads
from .measure import Measurement, measure
from .timing import warm_heap

_FORMAT, _VERSION = "prefillkit-bench", 1
_ROUNDS = 21


def cpu_model() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _check_outputs(json_path: Path | None, plot_path: Path | None) -> None:
    """Fail before measuring, not after."""
    for path in filter(None, (json_path, plot_path)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: expected a file in a folder that exists")
    if plot_path and plot_path.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"cannot plot to {plot_path}: expected a .png, .svg or .pdf file")
    if plot_path and not find_spec("matplotlib"):
        raise ValueError('--plot needs matplotlib. Run: pip install "prefillkit[plot]"')


def _table(title: str, results: Sequence[Measurement]) -> Table:
    table = Table(
        Column("workload", no_wrap=True),
        *("ms", "vs plain torch", "share of limit", "limit"),
        title=title,
        caption="BF16 dot products can take the delta rule past an fp32 matmul."
        if any(r.share_of_limit > 1 and r.workload.startswith("delta/") for r in results)
        else None,
    )
    for r in results:
        cells = f"{r.milliseconds:.2f}", f"{r.speedup:.1f}x", f"{r.share_of_limit:.0%}"
        table.add_row(r.workload, *cells, r.limit)
    return table


def bench(*, every_shape: bool, json_path: Path | None, plot_path: Path | None) -> None:
    _check_outputs(json_path, plot_path)
    warm_heap()
    console, device = Console(), torch.device("cpu")
    machine = {"cpu": cpu_model(), "isa": CpuBackend().isa, "threads": torch.get_num_threads()}
    title = "{cpu}, {isa}, {threads} threads".format(**machine)
    names = list(workloads.SHAPES if every_shape else workloads.HEADLINE)
    results = []
    for name in names:
        with console.status(f"Timing {name}"):
            results.append(measure(name, workloads.build(name, device), device, _ROUNDS))
    console.print(_table(title, results))

    if json_path:
        versions = {"prefillkit": prefillkit.__version__, "torch": str(torch.__version__)}
        report = {"format": _FORMAT, "version": _VERSION, **versions, **machine}
        text = json.dumps(report | {"results": [asdict(r) for r in results]}, indent=1)
        json_path.write_text(text + "\n")
    if plot_path:
        from .plot import plot_bars

        panels = {
            "speed-up over plain torch": ([r.speedup for r in results], "{:.1f}x"),
            "share of the machine's limit": ([r.share_of_limit for r in results], "{:.0%}"),
        }
        plot_bars(plot_path, title, names, panels)
