"""Keeping the host from waiting for an accelerator, and each rank on its own one."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ..ops.runtime.pytorch import indices


def upload(table: Tensor, device: torch.device) -> Tensor:
    """`table.to(device)`, which from the host would wait for all the work that is queued there."""
    if not table.is_cpu or device.type == "meta":
        return table.to(device)
    uploaded = indices.on_device(table, device)
    assert uploaded is not None
    return uploaded


def device_of(group: ProcessGroup, device_type: str) -> torch.device:
    """This rank's device, with its index: each thread has a current device of its own."""
    if device_type == "cpu":
        return torch.device("cpu")
    bound = group.bound_device_id
    if bound is not None and bound.type == device_type:
        return bound
    return torch.device(device_type, torch.accelerator.current_device_index())


def served_types(group: ProcessGroup) -> list[str]:
    return [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]


def message_device(device: torch.device, *groups: ProcessGroup) -> torch.device:
    """Where to exchange what the host must read: on the host, if the groups reach it."""
    if device.type != "cpu" and all("cpu" in served_types(group) for group in groups):
        return torch.device("cpu")
    return device
