"""A step's work as a list of tasks, and the loop that runs them in a process on the GPU.

The loop tells supervisor.py what it does, in marked lines of its output. Those pass through
compute-sanitizer too.
"""

import json
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

MARK = "@task "
#: Has a "status": "passed", "failed", "refused" or "skipped". Its "detail" is for people.
Row = dict[str, Any]
#: For a task that compiles, or computes a large reference.
LONG_SECONDS = 240.0


@dataclass(frozen=True)
class Task:
    name: str
    #: When a task spoils the device or hangs, the rest of its group are skipped.
    group: str
    run: Callable[[], Row]
    #: After this long, it has hung.
    seconds: float = 60.0


@dataclass(frozen=True)
class Orders:
    """What one process is to do of a step."""

    #: No task starts after this Unix time.
    until: float
    first: int = 0
    spoilt_groups: Sequence[str] = ()


def skipped(reason: str, *, is_essential: bool = False) -> Row:
    """Without an essential task, a step has not run, whatever else passed."""
    return {"status": "skipped", "detail": reason} | ({"essential": True} if is_essential else {})


def _tell(event: str, **facts: Any) -> None:
    print(MARK + json.dumps({"event": event, **facts}, allow_nan=False), flush=True)


def serve(
    tasks: Sequence[Task], orders: Orders, synchronize: Callable[[], object], **about: Any
) -> None:
    """`synchronize` raises once the device is spoilt, which only a new process can mend."""
    _tell("plan", count=len(tasks), about=about)
    for index, task in list(enumerate(tasks))[orders.first :]:
        if time.time() > orders.until:
            break
        _tell("begin", index=index, name=task.name, group=task.group, seconds=task.seconds)
        if task.group in orders.spoilt_groups:
            _tell("row", row=skipped(f"an earlier task of {task.group} crashed or hung"))
            continue
        try:
            _tell("row", row=task.run())
        except Exception as error:
            traceback.print_exc()
            _tell("row", row={"status": "failed", "detail": f"{type(error).__name__}: {error}"})
        synchronize()
    _tell("end")
