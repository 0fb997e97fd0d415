"""What a gate runs on: a backend, picked by name."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from prefillkit.bench.shapes import SHAPES, Use, names_for
from prefillkit.ops.runtime.library.backend import Backend
from prefillkit.ops.runtime.library.cpu import CpuBackend
from prefillkit.ops.runtime.library.selection import load_backend, load_triton, route_cpu_tensors
from prefillkit.ops.runtime.pytorch.entry_point import entry_points

from .cases import Case
from .report import GateError

_BACKENDS = ("cpu", "cuda", "ascend")


@dataclass(frozen=True)
class Target:
    name: str
    backend: Backend
    #: The CPU for an emulator, whose library is then given CPU tensors.
    device: torch.device
    #: "hardware" or "emulated".
    evidence: str = "hardware"

    @classmethod
    def emulated(cls, name: str, backend: Backend) -> "Target":
        return cls(name, backend, torch.device("cpu"), "emulated")

    @property
    def triton(self) -> Backend | None:
        """What runs the Triton kernels beside the backend, if anything does."""
        return load_triton() if self.device.type == "cuda" else self.backend.triton

    def takes(self, case: Case) -> bool:
        return case.is_for(self.backend.name) or (bool(self.triton) and case.is_for("triton"))

    def check_first_use(self, checks: bool) -> None:
        for backend in filter(None, (self.backend, self.triton)):
            backend.checks_first_use = checks

    def _calls(self) -> int:
        return self.backend.calls + (self.triton.calls if self.triton else 0)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Send calls to this target, and fail unless it served at least one."""
        before = self._calls()
        with route_cpu_tensors(self.backend) if self.device.type == "cpu" else nullcontext():
            yield
        if self._calls() == before:
            raise GateError(f"no call reached {self.backend.path.name}")


def workloads_for(backend: str, use: Use) -> list[str]:
    """Of the operators that the backend has a kernel for."""
    entries = entry_points()
    return [n for n in names_for(use) if backend in entries[SHAPES[n].kind.operator].takes]


def targets_named(name: str) -> list[Target]:
    """Every level that this machine runs for "cpu"; one target for "cpu:avx2", "cuda", "ascend"."""
    backend, _, isa = name.partition(":")
    if backend == "cpu":
        runnable = CpuBackend().isas()
        if isa and isa not in runnable:
            raise GateError(f"this machine cannot run {name}; it has {', '.join(runnable)}")
        levels = [isa] if isa else runnable
        return [Target(f"cpu:{level}", CpuBackend(level), torch.device("cpu")) for level in levels]
    if name not in _BACKENDS:
        raise GateError(f"the backend is {name!r}, expected one of {', '.join(_BACKENDS)}")
    try:
        if name == "ascend":
            importlib.import_module("torch_npu")
        device = torch.device("npu" if name == "ascend" else name)
        target = Target(name, load_backend(device.type), device)
        # A gate judges each case by itself, even of a kernel that users would be kept from.
        target.check_first_use(False)
        return [target]
    except (ImportError, RuntimeError, ValueError) as error:
        raise GateError(f"cannot run on {name}: {error}") from error
