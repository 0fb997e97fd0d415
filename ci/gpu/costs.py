"""What a model's call costs on a real GPU: time on the wall, launches, waits and memory."""

import statistics
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.profiler import ProfilerActivity, profile

from prefillkit.bench.timing import Call

_ROUNDS = 9


@dataclass(frozen=True)
class Cost:
    milliseconds: float
    #: Kernels and copies. None where the profiler sees none.
    launches: int | None
    syncs: int
    peak_mib: float

    def __str__(self) -> str:
        launches = "uncounted" if self.launches is None else self.launches
        counts = f"{launches} launches, {self.syncs} syncs, {self.peak_mib:.0f} MiB"
        return f"{self.milliseconds:.2f} ms ({counts})"


def _milliseconds(call: Call) -> float:
    """With the host's time, which is most of a decode step's."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def _launches(call: Call) -> int | None:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        _milliseconds(call)
    return sum(event.device_type.name == "CUDA" for event in profiler.events() or ()) or None


def _syncs(call: Call) -> int:
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in seen)


def _peak_mib(call: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def measure(calls: Mapping[str, Call]) -> dict[str, Cost]:
    """The times are medians, taken in turns, and first: the profiler may slow later launches."""
    rounds = [{name: _milliseconds(call) for name, call in calls.items()} for _ in range(_ROUNDS)]
    times = {name: statistics.median(each[name] for each in rounds) for name in calls}
    return {
        name: Cost(times[name], _launches(call), _syncs(call), _peak_mib(call))
        for name, call in calls.items()
    }
