"""The DP x CP x TP device mesh."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..models.checks import check_choice, check_count

DIMENSIONS = ("dp", "cp", "tp")
_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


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
    check_count("dp_size", dp_size)
    check_count("cp_size", cp_size)
    limit = _as_timedelta(timeout)
    device_type = _default_device_type() if device_type is None else device_type
    check_choice("device_type", device_type, _BACKENDS)
    world_size = _world_size()
    if world_size % (dp_size * cp_size):
        raise ValueError(
            f"the world size is {world_size}, expected a multiple of "
            f"dp_size * cp_size = {dp_size} * {cp_size}"
        )

    backend = _BACKENDS[device_type]
    if device_type != "cpu":
        _select_device(device_type)
    if not dist.is_initialized():
        dist.init_process_group(backend, timeout=limit)

    # init_device_mesh has no portable way to give its groups a timeout, so they are made here.
    ranks = torch.arange(world_size, device="cpu").view(dp_size, cp_size, -1)
    groups = []
    for dim, size in enumerate(ranks.shape):
        members = ranks.movedim(dim, -1).reshape(-1, size).tolist()
        group, _ = dist.new_subgroups_by_enumeration(members, timeout=limit, backend=backend)
        assert isinstance(group, dist.ProcessGroup)
        groups.append(group)
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=DIMENSIONS)


def _as_timedelta(timeout: float | timedelta | None) -> timedelta | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, int | float | timedelta):
        raise TypeError(f"timeout is {type(timeout).__name__}, expected seconds or a timedelta")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not 0 < seconds < float("inf"):
        raise ValueError(f"timeout is {timeout}, expected a positive, finite time")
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


def _select_device(device_type: str) -> None:
    devices = getattr(torch, device_type, None)
    if devices is None or not devices.is_available():
        raise RuntimeError(f"device_type is {device_type!r}, but torch finds no such device")
    # Whoever started the process group has chosen this rank's device too.
    if not dist.is_initialized():
        devices.set_device(int(os.environ.get("LOCAL_RANK", 0)))
