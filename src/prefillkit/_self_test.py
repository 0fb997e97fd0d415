"""Running every operator on a device beside its reference, for `prefillkit doctor`."""

from collections.abc import Iterator
from functools import cache

import torch

from prefillkit.ops.runtime import of_each_operator
from prefillkit.ops.runtime.gating.case import BF16, Case
from prefillkit.ops.runtime.pytorch import first_use
from prefillkit.ops.runtime.pytorch.entry_point import EntryPoint, entry_points

_BACKENDS = {"cpu": ("cpu",), "cuda": ("triton", "cuda"), "npu": ("ascend",)}


@cache
def _small_cases() -> list[Case]:
    every = (case for module in of_each_operator("*cases") for case in module.cases())
    return [case for case in every if case.cost and not case.large]


def _cases(entry: EntryPoint, device: torch.device) -> list[Case]:
    """Those of its first use, or else its first accuracy case. None if it cannot run there."""
    for backend in _BACKENDS[device.type]:
        own = (c for c in _small_cases() if c.operator == entry.operator and c.is_for(backend))
        # The CPU's dtypes share their kernels, which have run on such chips before.
        dtype = BF16 if backend == "cpu" else None
        if first := next(own, None):
            return first_use.cases_for(entry, backend, dtype) or [first]
    return []


def _problem(entry: EntryPoint, cases: list[Case], device: torch.device) -> str | None:
    try:
        backend = entry.backend(device)
        # A backward pass that the backend lacks runs in plain torch.
        absence = None if entry.operator.endswith("_backward") else entry.absence(backend)
        if reason := absence or backend.unfit(device):
            return reason
        found = next(filter(None, (first_use.difference(case, device) for case in cases)), None)
    except (OSError, RuntimeError, ValueError) as error:  # No library, or no memory.
        return str(error)
    return found and f"it does not match the reference: {found}. Please report this"


def try_operators(device: torch.device) -> Iterator[tuple[str, str | None]]:
    """Each operator that the device should run, and what went wrong with it, if anything."""
    for operator, entry in entry_points().items():
        if cases := _cases(entry, device):
            yield operator, _problem(entry, cases, device)
