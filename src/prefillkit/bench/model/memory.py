"""How much memory a benchmark may take. Past that, Linux would kill it without a word."""

import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")


def read_field(file: Path | str, name: str) -> int:
    """From one of the kernel's lists of counts. Sizes are in bytes."""
    count, unit = re.findall(rf"(?m)^{name}:?\s+(\d+)( kB)?", Path(file).read_text())[0]
    return int(count) * (1024 if unit else 1)


def free_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return int(torch.get_device_module(device).mem_get_info(device)[0])
    free = read_field("/proc/meminfo", "MemAvailable")
    # A container's limit, if there is one.
    with suppress(OSError, ValueError):
        limit = int((_CGROUP / "memory.max").read_text())
        free = min(free, limit - read_field(_CGROUP / "memory.stat", "anon"))
    return free


@contextmanager
def within_free_memory(device: torch.device) -> Iterator[None]:
    """Make an allocation that the host cannot back raise, as it does on an accelerator."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    if device.type == "cpu" and limits[0] == resource.RLIM_INFINITY:
        most = read_field("/proc/self/status", "VmData") + free_bytes(device)
        resource.setrlimit(resource.RLIMIT_DATA, (most, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
