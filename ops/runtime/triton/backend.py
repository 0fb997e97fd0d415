"""The Triton kernels as a backend. It takes the same structs as a library, and needs no plugin."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch

from .. import of_each_operator, torch_private
from ..library.abi import TensorView
from ..library.backend import Backend
from ..library.cpu import CpuBackend
from .plan import ALIGNMENT, WORKSPACE, Argument, Chip, Launch, Plan, View

_MOST_PLANS = 1024
#: A launch, its compiled kernel, and the arguments in that kernel's order.
Step = tuple[Launch, Any, list[Argument]]


@cache
def _planners() -> dict[str, Callable[[Plan, Any], None]]:
    modules = of_each_operator("triton/launches")
    return {entry: planner for module in modules for entry, planner in module.PLANNERS.items()}


@cache
def _tensor_fields(struct: type[ctypes.Structure]) -> dict[str, int]:
    """The word of the struct at which each tensor's address is."""
    fields = (name for name, kind, *_ in struct._fields_ if kind is TensorView)
    return {name: getattr(struct, name).offset // 8 for name in fields}


class TritonBackend(Backend):
    """Its library is the CPU's, for the checks in validate.h, which read no tensor."""

    def __init__(self) -> None:
        self._checker = CpuBackend()
        super().__init__(self._checker.path)
        self.name = "triton"
        self._known: dict[tuple[object, ...], tuple[list[Step], int]] = {}

    def has(self, entry: str) -> bool:
        return entry in _planners()

    def chip(self, device: torch.device) -> Chip:
        gpu = torch.cuda.get_device_properties(device)
        shared = gpu.shared_memory_per_block_optin
        return Chip(10 * gpu.major + gpu.minor, gpu.multi_processor_count, shared)

    def unfit(self, device: torch.device) -> str | None:
        if torch.version.cuda is None:
            return f"torch {torch.__version__} is not a CUDA build"
        if (found := self.chip(device).architecture) < 80:
            return f"it is sm_{found}, and the Triton kernels need sm_80 or later"
        try:
            # This builds Triton's launcher, which takes a C compiler and Python's headers.
            import_module("triton").runtime.driver.active.get_current_target()
        except Exception as error:
            return f"Triton does not start: {error}"
        return None

    def plan(self, entry: str, args: ctypes.Structure, chip: Chip) -> Plan:
        self.workspace_bytes(entry, args, self._checker.context(torch.device("cpu")))
        plan = Plan(args, chip)
        _planners()[entry](plan, args)
        return plan

    def run(self, entry: str, args: ctypes.Structure, device: torch.device) -> None:
        words, bases = memoryview(bytes(args)).cast("Q").tolist(), {}
        for field, word in _tensor_fields(type(args)).items():
            bases[field] = words[word]
            words[word] %= ALIGNMENT
        if (known := self._known.get(key := (entry, device, *words))) is None:
            if len(self._known) >= _MOST_PLANS:
                self._known.clear()
            known = self._known[key] = self._prepare(entry, args, device)
        steps, size = known
        workspace = torch.empty(size, dtype=torch.uint8, device=device) if size else None
        bases[WORKSPACE] = 0 if workspace is None else workspace.data_ptr()
        placed = [
            (launch, kernel, [bases[v.field] + v.offset if type(v) is View else v for v in values])
            for launch, kernel, values in steps
        ]
        self.enqueue(placed, args, workspace, device)
        self.calls += 1

    def _prepare(
        self, entry: str, args: ctypes.Structure, device: torch.device
    ) -> tuple[list[Step], int]:
        if reason := self.unfit(device):
            raise RuntimeError(f"the Triton kernels cannot run on {device}: {reason}")
        from .compiler import compiled

        plan = self.plan(entry, args, self.chip(device))
        package = _planners()[entry].__module__.rpartition(".")[0]
        architecture = plan.chip.architecture
        steps = [(each, *compiled(package, each, architecture, device)) for each in plan.launches]
        return steps, plan.workspace_bytes

    def enqueue(
        self,
        steps: list[Step],
        args: ctypes.Structure,
        workspace: torch.Tensor | None,
        device: torch.device,
    ) -> None:
        """The steps have their addresses. The emulator wants the rest, to know their bounds."""
        with torch.accelerator.device_index(device.index):
            stream = torch_private.cuda_stream(device)
            for launch, kernel, values in steps:
                kernel[launch.blocks, 1, 1](*values, stream=stream)
