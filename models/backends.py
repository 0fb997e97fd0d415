"""Asking a device's backend whether it serves a kind of call."""

from collections.abc import Hashable
from functools import cache

import torch
from torch import Tensor, nn

from ..ops.runtime.library import selection
from ..ops.runtime.pytorch import first_use
from ..ops.runtime.pytorch.entry_point import EntryPoint


def runs_cpu_kernels(tensor: Tensor) -> bool:
    """These serve every valid call, so there is nothing to ask."""
    return tensor.is_cpu and selection.routing[0] is None


def is_trained(module: nn.Module, *inputs: Tensor, may_be_recomputed: bool = True) -> bool:
    """Whether a backward pass may follow. A reentrant checkpoint first runs without gradients,
    and must run the same code when it recomputes, so training mode is enough."""
    if module.training and may_be_recomputed:
        return True
    return torch.is_grad_enabled() and any(t.requires_grad for t in (*inputs, *module.parameters()))


def refusal(device: torch.device, *entries: EntryPoint, **call: Hashable) -> str | None:
    """Why the device's backend does not take this dtype and these sizes at each entry point, or
    gets them wrong."""
    if reason := _refusal(selection.routing[0], device, entries, **call):
        return reason
    faults = (first_use.fault(entry, device, call.get("dtype")) for entry in entries)
    return next((f"the kernels on {device}: {fault}" for fault in faults if fault), None)


@cache
def _refusal(
    routed: object, device: torch.device, entries: tuple[EntryPoint, ...], **call: Hashable
) -> str | None:
    try:
        served = [(each, each.backend(device)) for each in entries]
        reasons = (
            each.absence(backend) or each.refusal(backend.name, **call) or backend.unfit(device)
            for each, backend in served
        )
        reason = next(filter(None, reasons), None)
    except (RuntimeError, ValueError) as error:  # The plugin is missing, or does not load.
        reason = str(error)
    return f"the kernels on {device}: {reason}" if reason else None
