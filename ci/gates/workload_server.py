"""One side of the regression gate: a process that runs workloads on the prefillkit it imports.

The arguments are a device type and the folder of the workloads, which both sides share. Each line
of input is "time", "move" or a workload's name, and gets a line in reply. To a name, that is a
digest of the results, or LACKING.
"""

import ctypes
import hashlib
import importlib
import sys
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

LACKING = "lacking"
#: A call is repeated until it is this long.
_LEAST_SECONDS = 0.002


def _digest(workload: Any) -> str:
    """Of the outputs, and of the states that were updated in place."""
    digest = hashlib.sha256()
    for leaf in tree_leaves([workload.run(), vars(workload)]):
        if isinstance(leaf, torch.Tensor):
            digest.update(leaf.cpu().contiguous().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _has_operator(kind: Any) -> bool:
    try:
        return hasattr(importlib.import_module(kind.module), kind.operator)
    except ModuleNotFoundError as error:
        # A module that is there but fails to import is a crash.
        if error.name != kind.module:
            raise
        return False


def _start(shapes: Any, name: str, device: torch.device) -> tuple[Any, str]:
    if not _has_operator(shapes.SHAPES[name].kind):
        return None, LACKING
    workload = shapes.build(name, device)
    try:
        return workload, _digest(workload)
    except ValueError as error:
        # How a plugin says that it predates an operator, or an argument.
        if "; upgrade it" not in str(error):
            raise
        return None, LACKING


def _move(workload: Any) -> None:
    """Onto other pages. Which ones a process gets can change its time by a quarter."""
    vars(workload).update(tree_map_only(torch.Tensor, torch.clone, vars(workload)))
    ctypes.CDLL(None).malloc_trim(0)
    workload.run()


def main(device_type: str, workload_folder: str) -> None:
    # Under a name of its own, so that its `import prefillkit` finds this side's.
    package = sys.modules["shared"] = ModuleType("shared")
    package.__path__ = [workload_folder]
    timing = importlib.import_module("shared.timing")
    timing.set_up_gate()
    shapes = importlib.import_module("shared.shapes")
    device = torch.device(device_type)
    workload: Any = None
    for request in map(str.strip, sys.stdin):
        answer = ""
        if request == "time":
            # The first call also refills the caches, and waits out the other side's threads.
            first = timing.seconds_per_call(workload.run, 1, device)
            repeats = max(1, round(_LEAST_SECONDS / first))
            answer = str(min(first, timing.seconds_per_call(workload.run, repeats, device)))
        elif request == "move":
            _move(workload)
        else:
            workload, answer = _start(shapes, request, device)
        print(answer, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
