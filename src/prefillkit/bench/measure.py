"""Measuring a workload beside plain torch and the machine's limit."""

from dataclasses import dataclass

import torch

from .timing import time_in_turns
from .workloads import Workload


@dataclass(frozen=True)
class Measurement:
    workload: str
    milliseconds: float
    #: How many times faster than plain, eager torch.
    speedup: float
    limit: str
    share_of_limit: float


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
