"""Tasks for what keeps users safe: the comparison at first use, and the assertion on slots."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

from prefillkit.ops.runtime.gating.case import BF16
from prefillkit.ops.runtime.pytorch import first_use
from prefillkit.ops.runtime.pytorch.entry_point import EntryPoint, entry_points

from ..gates.targets import Target
from .tasks import LONG_SECONDS, Row, Task

#: A failed assertion ends a process's use of the GPU, so this has one of its own.
BAD_SLOTS = """import sys, torch, prefillkit
ones = lambda *shape: torch.ones(shape, dtype=torch.bfloat16, device=sys.argv[1])
slots = torch.tensor([int(slot) for slot in sys.argv[2:]], device=sys.argv[1])
results = prefillkit.ops.causal_conv1d_qkv(
    ones(2, 1, 128), ones(128, 4), q_dim=0, k_dim=0, v_dim=128,
    conv_states=ones(3, 128, 3), cache_indices=slots, has_initial_state=True)
results[2].cpu()
"""


def _first_use(entry: EntryPoint, target: Target) -> Row:
    start = time.perf_counter()
    with target.running():
        cases = first_use.cases_for(entry, entry.backend(target.device).name, BF16)
        found = [first_use.difference(case, target.device) for case in cases]
    if any(found):
        return {"status": "failed", "detail": "; ".join(filter(None, found))}
    return {
        "status": "passed",
        "detail": f"it delays the first call by {time.perf_counter() - start:.1f} s",
    }


def first_use_tasks(target: Target, backend: str) -> Iterator[Task]:
    for operator, entry in entry_points().items():
        if backend in entry.takes:
            run = partial(_first_use, entry, target)
            yield Task(f"first-use/{operator}", operator, run, LONG_SECONDS)


def _bad_slots(slots: tuple[str, ...], message: str, target: Target) -> Row:
    command = [sys.executable, "-c", BAD_SLOTS, str(target.device), *slots]
    ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if ended.returncode and message in ended.stdout:
        return {"status": "passed"}
    detail = f"it ended with {ended.returncode}, expected an error that says {message!r}"
    return {"status": "failed", "detail": f"{detail}: {ended.stdout[-500:]}"}


def slot_tasks(target: Target) -> Iterator[Task]:
    for fault, slots in {"out of range": ("0", "3"), "used twice": ("1", "1")}.items():
        run = partial(_bad_slots, slots, f"a slot is {fault}", target)
        yield Task(f"slots/{fault.replace(' ', '-')}", "slots", run)
