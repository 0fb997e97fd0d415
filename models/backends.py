"""Asking a device's backend whether it serves a kind of call. Only it knows its limits."""

import warnings
from collections.abc import Callable, Hashable
from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..ops.runtime.library import selection


def runs_cpu_kernels(tensor: Tensor) -> bool:
    """These serve every valid call, so there is nothing to ask."""
    return tensor.is_cpu and selection.routing[0] is None


def serves(
    probe: Callable[..., object], device: torch.device, *kind: Hashable, otherwise: str = ""
) -> bool:
    """Whether `probe(device, *kind)` runs. It calls the operators on no tokens, once for each kind.

    With `otherwise`, which says what runs instead, a refusal gives a warning that has its reason.
    """
    return _serves(selection.routing[0], probe, device, kind, otherwise)


@cache
def _serves(
    routed: object,
    probe: Callable[..., object],
    device: torch.device,
    kind: tuple[Hashable, ...],
    otherwise: str,
) -> bool:
    try:
        # Under a tracer's mode, the call would never reach the backend.
        with _disable_current_modes():
            probe(device, *kind)
    except torch.OutOfMemoryError:
        raise  # It passes, so it must not be remembered.
    except (RuntimeError, TypeError, ValueError) as error:
        if otherwise:
            warnings.warn(f"{otherwise} on {device}: {error}", stacklevel=1)
        return False
    return True
