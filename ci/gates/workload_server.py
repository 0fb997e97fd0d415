"""One side of the regression gate: a process that runs workloads on the prefillkit it imports.

The argument is a device type. Each line of input is "time", "move" or the name of one of that
wheel's workloads, and gets a line in reply. To a name, that is a digest of the results, or LACKING.
"""

import ctypes
import hashlib
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from prefillkit.bench import shapes, timing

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


def _plugin_lacks(name: str, device: torch.device) -> bool:
    # Plugins are compared under this checkout's core. An earlier core has other modules.
    from prefillkit.ops.runtime.library.selection import backend_for
    from prefillkit.ops.runtime.pytorch.entry_point import entry_points

    return not backend_for(device).has(entry_points()[shapes.SHAPES[name].kind.operator].name)


def _start(name: str, device: torch.device) -> tuple[Any, str]:
    if name not in shapes.SHAPES or (device.type != "cpu" and _plugin_lacks(name, device)):
        return None, LACKING
    workload = shapes.build(name, device)
    return workload, _digest(workload)


def _move(workload: Any) -> None:
    """Onto other pages. Which ones a process gets can change its time by a quarter."""
    vars(workload).update(tree_map_only(torch.Tensor, torch.clone, vars(workload)))
    ctypes.CDLL(None).malloc_trim(0)
    workload.run()


def main(device_type: str) -> None:
    timing.set_up_gate()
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
            workload, answer = _start(request, device)
        print(answer, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
