"""Asking a device's backend whether it serves a kind of call."""

import warnings
from collections.abc import Hashable
from functools import cache

import torch
from torch import Tensor

from ..ops.runtime.library import selection
from ..ops.runtime.pytorch.entry_point import EntryPoint
from .patching.fallbacks import FallbackWarning


def runs_cpu_kernels(tensor: Tensor) -> bool:
    """These serve every valid call, so there is nothing to ask."""
    return tensor.is_cpu and selection.routing[0] is None


def serves(
    device: torch.device, *entries: EntryPoint, otherwise: str = "", **call: Hashable
) -> bool:
    """Whether the device's backend takes a call of this dtype and these sizes, at each entry point.

    With `otherwise`, which says what runs instead, a refusal gives one warning that has its reason.
    """
    return _serves(selection.routing[0], device, entries, otherwise, **call)


@cache
def _serves(
    routed: object,
    device: torch.device,
    entries: tuple[EntryPoint, ...],
    otherwise: str,
    **call: Hashable,
) -> bool:
    try:
        backend = selection.backend_for(device)
        reasons = [each.absence(backend) or each.refusal(backend.name, **call) for each in entries]
        reason = next(filter(None, reasons), None) or backend.unfit(device)
    except (RuntimeError, ValueError) as error:  # The plugin is missing, or does not load.
        reason = str(error)
    if reason and otherwise:
        warnings.warn(f"{otherwise} on {device}: {reason}", FallbackWarning, stacklevel=1)
    return not reason
