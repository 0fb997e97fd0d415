"""What only a real GPU can tell: how long calls and their kernels take."""

import re
import statistics
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch.profiler import ProfilerActivity, profile

from prefillkit.bench.timing import Call

_ROUNDS = 25
#: More than any L2 holds.
_FLUSH_BYTES = 512 << 20
#: The GPU idles for this many cycles first, so that Python has queued the whole call by its start.
_HEAD_START_CYCLES = 10_000_000


def device_microseconds(calls: Mapping[str, Call]) -> dict[str, float]:
    """Each call's median time on the device from a cold L2, measured in turns."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            flush.zero_()
            torch.cuda._sleep(_HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
            start.record()
            call()
            end.record()
            end.synchronize()
            samples[name].append(start.elapsed_time(end) * 1e3)
    return {name: statistics.median(times) for name, times in samples.items()}


def kernel_microseconds(call: Call) -> dict[str, float]:
    """The median time of each of our kernels in a call, by torch's profiler."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        device_microseconds({"call": call})
    samples = defaultdict(list)
    for event in profiler.events() or ():
        if ours := re.search(r"pk::cuda::\w+::(\w+)", event.name):
            samples[ours[1]].append(event.time_range.elapsed_us())
    return {kernel: statistics.median(times) for kernel, times in samples.items()}


def peak_bytes_per_microsecond() -> float:
    gpu = torch.cuda.get_device_properties()
    # The clock is in kHz and the width in bits. Data moves on both edges.
    return float(2 * gpu.memory_clock_rate / 1e3 * gpu.memory_bus_width / 8)
