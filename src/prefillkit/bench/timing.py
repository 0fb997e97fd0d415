"""Timing calls in turns, so that a busy machine slows them all alike."""

import ctypes
import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Call = Callable[[], object]

#: Each turn repeats a call until it has run this long, so that short calls are resolved too.
_TURN_SECONDS = 0.01
#: The floors were set on this many threads; more would scale a copy and a kernel differently.
_GATE_THREADS = 2
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def warm_heap() -> None:
    """Make glibc keep freed memory. Page faults on fresh outputs would otherwise set the times."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def set_up_gate() -> None:
    """The heap and the threads with which a gate takes its times."""
    warm_heap()
    torch.set_num_threads(min(_GATE_THREADS, len(os.sched_getaffinity(0))))


@dataclass(frozen=True)
class Timings:
    #: Each call's seconds, in each round.
    samples: dict[str, list[float]]

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def ratio(self, name: str, to: str) -> float:
        """The median, over rounds, of one call's time over another's."""
        pairs = zip(self.samples[name], self.samples[to], strict=True)
        return statistics.median(a / b for a, b in pairs)


def seconds_per_call(call: Call, repeats: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def time_in_turns(calls: Mapping[str, Call], rounds: int, device: torch.device) -> Timings:
    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = max(1, round(_TURN_SECONDS / seconds_per_call(call, 1, device)))
    return take_turns(calls, rounds, device, repeats)


def take_turns(
    calls: Mapping[str, Call],
    rounds: int,
    device: torch.device,
    repeats: Mapping[str, int] | None = None,
) -> Timings:
    """For calls that are warm already. Without `repeats`, a turn is one call."""
    repeats = repeats or dict.fromkeys(calls, 1)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for round_number in range(rounds):
        # Each call finds the caches as its predecessor left them, so the order alternates.
        for name in reversed(list(calls)) if round_number % 2 else calls:
            samples[name].append(seconds_per_call(calls[name], repeats[name], device))
    return Timings(samples)
