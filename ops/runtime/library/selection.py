"""Which backend serves a tensor. There is no fallback from one device to another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from ..triton.backend import TritonBackend
from .ascend import load_ascend
from .backend import Backend
from .cpu import CpuBackend
from .cuda import load_cuda

_LOADERS: dict[str, Callable[[], Backend]] = {
    "cpu": CpuBackend,
    "cuda": load_cuda,
    "npu": load_ascend,
}
#: The backend that serves CPU tensors in place of the CPU's own, and whether it acts as a device.
routing: tuple[Backend | None, bool] = None, False


@cache
def load_backend(device_type: str) -> Backend:
    if device_type not in _LOADERS:
        raise ValueError(
            f"prefillkit has no kernels for {device_type} tensors; "
            f"expected one of: {', '.join(_LOADERS)}"
        )
    backend = _LOADERS[device_type]()
    backend.checks_first_use = device_type != "cpu"
    return backend


@cache
def load_triton() -> TritonBackend:
    backend = TritonBackend()
    backend.checks_first_use = True
    return backend


def backend_for(device: torch.device, *, in_triton: bool = False) -> Backend:
    """`in_triton` says that the operator's GPU kernel is Triton's, and not the plugin's."""
    if routing[0] is not None and device.type == "cpu":
        return (in_triton and routing[0].triton) or routing[0]
    return load_triton() if in_triton and device.type == "cuda" else load_backend(device.type)


def host_reads(tensor: torch.Tensor) -> bool:
    """Whether the host can look at this tensor's values without waiting for a device."""
    return tensor.is_cpu and not routing[1]


@contextmanager
def route_cpu_tensors(backend: Backend, *, as_device: bool = False) -> Iterator[Backend]:
    """The hook for emulators, tests and gates: `backend` serves CPU tensors, in every thread.

    With `as_device`, index values reach the kernels unchecked, as they do on an accelerator.
    """
    global routing
    before, routing = routing, (backend, as_device)
    try:
        yield backend
    finally:
        routing = before
