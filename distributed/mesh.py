"""The DP x CP x TP device mesh."""

import os
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..models.plain_values import check_choice, check_count
from .host_and_device import device_of
from .replica import Replica, replica_of_group

DIMENSIONS = ("dp", "cp", "tp")
_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# torch counts a timeout in whole milliseconds, and adds it to a clock of nanoseconds.
_SHORTEST_TIMEOUT, _LONGEST_TIMEOUT = timedelta(milliseconds=1), timedelta(days=36500)


def init_mesh(
    dp_size: int = 1,
    cp_size: int = 1,
    *,
    device_type: str | None = None,
    timeout: float | timedelta | None = None,
) -> DeviceMesh:
    """Arrange all ranks as ("dp", "cp", "tp"). Every rank must make the same call.

    TP takes the ranks that are left: `mesh["tp"].size()` is `world_size / (dp_size * cp_size)`.
    If there is no default process group, one is started from torchrun's variables.

    Args:
        device_type: "cpu" (gloo), "cuda" (NCCL) or "npu" (HCCL). By default, what the existing
            process group serves, or else the machine's accelerator.
        timeout: how long a rank waits for the others before it raises, in seconds or as a
            timedelta. By default, torch's limit for the backend.
    """
    device_type = _default_device_type() if device_type is None else device_type
    if not dist.is_initialized():
        limit = _check_arguments(dp_size, cp_size, device_type, timeout)
        own = _select_device(device_type)
        dist.init_process_group(_BACKENDS[device_type], timeout=limit, device_id=own)
    arguments = {"dp_size": dp_size, "cp_size": cp_size, "device_type": device_type}
    with _world(timeout).call("init_mesh", lambda: {k: repr(v) for k, v in arguments.items()}):
        limit = _check_arguments(dp_size, cp_size, device_type, timeout)
    backend, device = _BACKENDS[device_type], None
    if device_type != "cpu":
        # Ranks meet before each exchange. Over gloo, that does not wait for the device.
        backend = f"cpu:gloo,{device_type}:{backend}"
        device = device_of(_default_group(), device_type)

    # init_device_mesh has no portable way to give its groups a timeout, so they are made here.
    ranks = torch.arange(dist.get_world_size(), device="cpu").view(dp_size, cp_size, -1)
    groups = []
    for dim, size in enumerate(ranks.shape):
        for members in ranks.movedim(dim, -1).reshape(-1, size).tolist():
            group = dist.new_group(members, timeout=limit, backend=backend, device_id=device)
            groups += [group] if isinstance(group, dist.ProcessGroup) else []
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=DIMENSIONS)


def _check_arguments(
    dp_size: int, cp_size: int, device_type: str, timeout: float | timedelta | None
) -> timedelta | None:
    """Returns the timeout."""
    check_count("dp_size", dp_size)
    check_count("cp_size", cp_size)
    limit = _as_timedelta(timeout)
    check_choice("device_type", device_type, _BACKENDS)
    world_size = _world_size()
    if world_size % (dp_size * cp_size):
        raise ValueError(
            f"the world size is {world_size}, expected a multiple of "
            f"dp_size * cp_size = {dp_size} * {cp_size}"
        )
    devices = getattr(torch, device_type, None)
    if devices is None or not devices.is_available():
        raise RuntimeError(f"device_type is {device_type!r}, but torch finds no such device")
    return limit


def _world(timeout: float | timedelta | None) -> Replica:
    """All ranks as one replica, since groups that they made differently would never connect."""
    limit = None
    # A bad timeout is refused within the call, where the other ranks hear of it.
    with suppress(TypeError, ValueError):
        limit = _as_timedelta(timeout)
    return replica_of_group(_default_group(), limit)


def _default_group() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _as_timedelta(timeout: float | timedelta | None) -> timedelta | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, int | float | timedelta):
        raise TypeError(f"timeout is {type(timeout).__name__}, expected seconds or a timedelta")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not _SHORTEST_TIMEOUT.total_seconds() <= seconds <= _LONGEST_TIMEOUT.total_seconds():
        raise ValueError(f"timeout is {timeout}, expected from a millisecond to 100 years")
    return timedelta(seconds=seconds)


def _default_device_type() -> str:
    if dist.is_initialized() and dist.get_backend() == "gloo":
        return "cpu"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator and accelerator.type in _BACKENDS else "cpu"


def _world_size() -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    if missing := [name for name in _LAUNCH_VARIABLES if name not in os.environ]:
        raise RuntimeError(
            f"there is no process group, and the environment lacks {', '.join(missing)}: "
            "launch with torchrun, or call torch.distributed.init_process_group first"
        )
    return int(os.environ["WORLD_SIZE"])


def _select_device(device_type: str) -> torch.device | None:
    """For a new default group only: whoever starts one chooses this rank's device too."""
    if device_type == "cpu":
        return None
    device = torch.device(device_type, int(os.environ.get("LOCAL_RANK", 0)))
    getattr(torch, device_type).set_device(device)
    return device
