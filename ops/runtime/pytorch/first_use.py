"""Comparing an accelerator's kernel with the reference, once, before it is first used there.

A compiler, a driver or a chip can be wrong in ways that no emulator shows. Each operator's
first_use.py has a few small cases, which between them reach each of its kernels.
"""

import threading
import warnings
from functools import cache, partial
from typing import TYPE_CHECKING

import torch

from .. import of_each_operator
from ..library.backend import Backend
from .indices import is_capturing
from .isolation import isolated

if TYPE_CHECKING:
    from ..gating.case import Case
    from .entry_point import EntryPoint

_lock = threading.Lock()


class _Thread(threading.local):
    is_comparing = False


_thread = _Thread()


@cache
def _cases() -> list["Case"]:
    return [case for module in of_each_operator("first_use") for case in module.cases()]


def cases_for(entry: "EntryPoint", backend: str, dtype: object = None) -> list["Case"]:
    """Those that the backend takes, for activations of this dtype, or of any."""
    own = (case for case in _cases() if case.operator == entry.operator and case.is_for(backend))
    return [case for case in own if dtype is None or case.call.get("dtype", dtype) == dtype]


def _compare(case: "Case", device: torch.device) -> str | None:
    _thread.is_comparing = True
    try:
        share = case.build()(device)
    except (torch.OutOfMemoryError, MemoryError):
        raise  # That says nothing about the kernel.
    except Exception as error:
        return f"in the case {case.name}, {type(error).__name__}: {error}"
    if share <= 1:
        return None
    return f"in the case {case.name}, the error is {share:.3g} times the tolerance"


def difference(case: "Case", device: torch.device) -> str | None:
    """How this case's result on the device differs from the reference's, if it does."""
    return isolated(partial(_compare, case, device), device)


def _judge(entry: "EntryPoint", backend: Backend, device: torch.device, dtype: object) -> None:
    with _lock:
        if (entry.name, device, dtype) in backend.verdicts:
            return
        cases = cases_for(entry, backend.name, dtype)
        found = next(filter(None, (difference(case, device) for case in cases)), None)
        backend.verdicts[entry.name, device, dtype] = found and (
            f"{entry.operator} is not used on {device}, where it does not match the reference: "
            f"{found}. Please report this, with the output of `prefillkit doctor`"
        )


def fault(entry: "EntryPoint", device: torch.device, dtype: object = None) -> str | None:
    """Why this kernel must not be used on the device, with activations of this dtype, if so."""
    backend, key = entry.backend(device), (entry.name, device, dtype)
    if not backend.checks_first_use or _thread.is_comparing:
        return None
    if key not in backend.verdicts:
        if is_capturing(device):
            warnings.warn(
                f"prefillkit's {entry.operator} was captured before it could be checked on "
                f"{device}. Call it once before capturing a graph",
                stacklevel=2,
            )
            return None
        _judge(entry, backend, device, dtype)
    return backend.verdicts[key]


def require_right(entry: "EntryPoint", device: torch.device, dtype: torch.dtype) -> bool:
    """Raise if the kernel is wrong. Otherwise say whether it is known to be right yet."""
    if reason := fault(entry, device, dtype):
        raise RuntimeError(reason)
    return (
        not _thread.is_comparing and (entry.name, device, dtype) in entry.backend(device).verdicts
    )
