"""Measuring a workload beside plain torch and the machine's limit, and a call beside torch's."""

from dataclasses import dataclass
from functools import partial

import torch

from prefillkit.ops.runtime.gating.workload import Workload

from .timing import Call, time_in_turns


@dataclass(frozen=True)
class Measurement:
    workload: str
    milliseconds: float
    #: How many times faster than plain, eager torch.
    speedup: float
    limit: str
    share_of_limit: float


@dataclass(frozen=True)
class Overhead:
    workload: str
    microseconds: float
    #: A tiny call's time, over that of a tiny `torch.add`.
    times_add: float


def measure_overhead(name: str, workload: Workload, rounds: int) -> Overhead:
    # The first calls of a kind take longer, and would make each turn too short.
    for _ in range(3):
        workload.run()
    a, b = torch.ones(2, 16)
    calls: dict[str, Call] = {"ours": workload.run, "add": partial(torch.add, a, b)}
    timings = time_in_turns(calls, rounds, a.device)
    return Overhead(name, timings.median("ours") * 1e6, timings.ratio("ours", to="add"))


def measure(
    name: str,
    workload: Workload,
    device: torch.device,
    rounds: int,
    plain_seconds: float | None = None,
) -> Measurement:
    """Plain torch is timed too, unless its time is given."""
    limit = workload.limit()
    close = time_in_turns({"ours": workload.run, "limit": limit.call}, rounds, device)
    if plain_seconds is None:
        # Apart, because plain torch is slow and its temporaries would sweep the others' caches.
        calls = {"ours": workload.run, "plain": workload.plain}
        speedup = time_in_turns(calls, max(1, rounds // 6), device).ratio("plain", to="ours")
    else:
        speedup = plain_seconds / close.median("ours")
    return Measurement(
        name,
        close.median("ours") * 1e3,
        speedup,
        limit.name,
        close.ratio("limit", to="ours") * limit.factor,
    )
