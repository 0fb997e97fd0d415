"""Runs the Triton kernels on the CPU: the PTX and the launches that a GPU would be given."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from ci.build.cuda import CudaBuild
from prefillkit.ops.runtime.triton import plan
from prefillkit.ops.runtime.triton.backend import Step, TritonBackend
from prefillkit.ops.runtime.triton.compiler import CONSTANT

from . import Chip, EmulatedGpu, Mode

_SCALARS: dict[str, Any] = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}
#: Triton appends pointers to scratch memory, which these kernels do not use.
_HIDDEN_POINTERS = 2


class AbsentGpu(TritonBackend):
    """Plans and compiles for a chip, and runs nothing."""

    def __init__(self, chip: Chip) -> None:
        super().__init__()
        self._chip = plan.Chip(chip.architecture, chip.multiprocessors, chip.most_shared_bytes)
        self.steps: list[Step] = []

    def chip(self, device: torch.device) -> plan.Chip:
        return self._chip

    def unfit(self, device: torch.device) -> str | None:
        return None

    def enqueue(
        self,
        steps: list[Step],
        args: ctypes.Structure,
        workspace: torch.Tensor | None,
        device: torch.device,
    ) -> None:
        self.steps += steps


class EmulatedTriton(AbsentGpu):
    """A backend for `route_cpu_tensors`, or an `EmulatedGpu`'s `triton`. `edit` plants faults."""

    def __init__(
        self,
        build: CudaBuild,
        chip: Chip,
        mode: Mode = Mode.CHECK_RACES_BUT_COPIES,
        edit: Callable[[str], str] = str,
    ) -> None:
        super().__init__(chip)
        #: It has the counts of what ran.
        self.gpu, self._edit = EmulatedGpu(build, chip, mode, ptx=""), edit

    def enqueue(
        self,
        steps: list[Step],
        args: ctypes.Structure,
        workspace: torch.Tensor | None,
        device: torch.device,
    ) -> None:
        super().enqueue(steps, args, workspace, device)
        workspace = torch.empty(0, dtype=torch.uint8) if workspace is None else workspace
        bounds = self.gpu.begin_call(args, workspace)
        for launch, kernel, values in steps:
            typed = zip(kernel.src.signature.values(), values, strict=True)
            given = [_SCALARS.get(t, ctypes.c_void_p)(v) for t, v in typed if t != CONSTANT]
            given += [ctypes.c_void_p() for _ in range(_HIDDEN_POINTERS)]
            threads, shared = 32 * kernel.metadata.num_warps, kernel.metadata.shared
            self.gpu.load(self._edit(kernel.asm["ptx"]))
            self.gpu.launch_within(bounds, kernel.name, given, launch.blocks, threads, shared)
