"""One side of the regression gate: a process that runs workloads on the prefillkit it imports.

The argument is a device type. Each line of input gets a line in reply. "THREADS NAME" starts that
workload, and gets a digest of its results, or LACKING. "time EXPECTED" gets the seconds of a call.
Both sides are told to expect the same time, so that both time it in the same way.
"""

import ctypes
import hashlib
import os
import sys
import time
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from prefillkit.bench import shapes, timing

from .model_workloads import MODELS, model_call

LACKING = "lacking"
#: A call is repeated until it is this long.
_LEAST_SECONDS = 0.002
#: A call that is this long hardly depends on its pages, or on what the caches held.
_LONG_SECONDS = 0.015
_MOST_ATTEMPTS, _FEW_FAULTS = 8, 50
_CORES = os.sched_getaffinity(0)
_SCHEDULER = Path("/proc/thread-self/schedstat")


def _digest(workload: Any) -> str:
    """Of the outputs, and of the states that were updated in place."""
    digest = hashlib.sha256()
    for leaf in tree_leaves([workload.run(), vars(workload)]):
        if isinstance(leaf, torch.Tensor):
            digest.update(leaf.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _plugin_lacks(name: str, device: torch.device) -> bool:
    # Plugins are compared under this checkout's core. An earlier core has other modules.
    from prefillkit.ops.runtime.library.selection import backend_for
    from prefillkit.ops.runtime.pytorch.entry_point import entry_points

    return not backend_for(device).has(entry_points()[shapes.SHAPES[name].kind.operator].name)


def _start(name: str, device: torch.device) -> Any:
    if name in MODELS:
        return SimpleNamespace(run=model_call(name))
    if name not in shapes.SHAPES or (device.type != "cpu" and _plugin_lacks(name, device)):
        return None
    return shapes.build(name, device)


def _waited() -> float:
    """The seconds for which other processes have kept this thread from its core."""
    return int(_SCHEDULER.read_bytes().split()[1]) / 1e9 if _SCHEDULER.exists() else 0


def _seconds(workload: Any, repeats: int, device: torch.device) -> float:
    if device.type != "cpu" or torch.get_num_threads() > 1:
        return timing.seconds_per_call(workload.run, repeats, device)
    # Both sides take the same core, because cores differ in their neighbours.
    os.sched_setaffinity(0, {max(_CORES)})
    start = time.perf_counter() - _waited()
    for _ in range(repeats):
        workload.run()
    # In this order, a wait between the two readings adds to the time, and cannot make it negative.
    seconds = -_waited() + time.perf_counter() - start
    os.sched_setaffinity(0, _CORES)
    return seconds / repeats


def _time(workload: Any, expected: float, device: torch.device) -> float:
    if expected < _LONG_SECONDS and torch.get_num_threads() == 1:
        # Onto other pages: which ones a process gets can change its time by a quarter.
        vars(workload).update(tree_map_only(torch.Tensor, torch.clone, vars(workload)))
        ctypes.CDLL(None).malloc_trim(0)
    repeats, times = max(1, round(_LEAST_SECONDS / expected)), list[float]()
    # Page faults can triple a time, and the heap takes several calls to stop growing.
    while len(times) < _MOST_ATTEMPTS:
        faults = getrusage(RUSAGE_SELF).ru_minflt
        times.append(_seconds(workload, repeats, device))
        warm = len(times) > 1 or expected >= _LONG_SECONDS
        if warm and getrusage(RUSAGE_SELF).ru_minflt - faults <= _FEW_FAULTS:
            break
    return min(times)


def main(device_type: str) -> None:
    timing.warm_heap()
    device, current, workload, digest = torch.device(device_type), "", None, LACKING
    for request in map(str.split, sys.stdin):
        if request[0] == "time":
            print(_time(workload, float(request[1]), device), flush=True)
            continue
        torch.set_num_threads(min(int(request[0]), len(_CORES)))
        if request[1] != current:
            workload = _start(current := request[1], device)
            digest = _digest(workload) if workload else LACKING
        print(digest, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
