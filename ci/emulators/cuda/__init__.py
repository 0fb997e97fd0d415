"""Runs the CUDA library on the CPU: its own host code, and the PTX that it ships."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from dataclasses import astuple, dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ci.build.cuda import CudaBuild
from prefillkit.ops.runtime.library.abi import Context
from prefillkit.ops.runtime.library.cuda import CudaBackend

from .build import link_emulator
from .footprint import Ranges, footprint, merged, tensor_ranges

#: What a call may read, and what it may write.
Bounds = tuple[list[Ranges], list[Ranges]]


@dataclass(frozen=True)
class Chip:
    architecture: int
    multiprocessors: int
    most_shared_bytes: int
    driver_version: int = 13000
    devices: int = 1


A100 = Chip(80, 108, 163 << 10)
L4 = Chip(89, 58, 99 << 10)
H100 = Chip(90, 132, 227 << 10)
#: Its tensor-core instructions are not emulated.
B200 = Chip(100, 148, 227 << 10)


class Mode(IntEnum):
    CHECK_RACES = 0
    BOUNDS_ONLY = 1
    COUNT_TRAFFIC = 2
    #: Several threads may store the same bytes to shared memory, as Triton's do.
    CHECK_RACES_BUT_COPIES = 3


@dataclass(frozen=True)
class Launch:
    kernel: str
    device: int
    stream: int
    blocks: int
    threads: int
    dynamic_shared_bytes: int
    instructions: int
    #: These three are counted only in Mode.COUNT_TRAFFIC. memory.h defines them.
    l2_sectors: int
    dram_sectors: int
    bank_conflicts: int


@cache
def _parse(path: Path, ptx: str) -> int:
    library, module = ctypes.CDLL(str(path)), c_int()
    _check_runtime(library, library.emulator_parse(ptx.encode(), ctypes.byref(module)))
    return module.value


def _check_runtime(library: ctypes.CDLL, status: int) -> None:
    if status:
        library.cudaGetErrorString.restype = c_char_p
        raise RuntimeError(library.cudaGetErrorString(status).decode())


class EmulatedGpu(CudaBackend):
    """A backend for `route_cpu_tensors`. With `ptx`, it runs that instead of the library's own."""

    def __init__(
        self, build: CudaBuild, chip: Chip, mode: Mode = Mode.CHECK_RACES, ptx: str | None = None
    ) -> None:
        super().__init__(link_emulator(build))
        self.library.emulator_log.restype = c_char_p
        self.load(build.ptx(chip.architecture) if ptx is None else ptx)
        self.chip, self.mode = chip, mode
        self.device_index = self.stream = 0
        self.launches: list[Launch] = []
        #: What the calls so far had to move: each input and output once, and each pool both ways.
        self.least_bytes = 0

    def load(self, ptx: str) -> None:
        self.module = _parse(self.path, ptx)

    def architecture(self, device: torch.device) -> int:
        return self.chip.architecture

    def context(self, device: torch.device) -> Context:
        return Context(size=ctypes.sizeof(Context), stream=self.stream, device=self.device_index)

    def run(self, entry: str, args: ctypes.Structure, device: torch.device) -> None:
        context = self.context(device)
        with self._device([], []):
            size = self.workspace_bytes(entry, args, context)
        workspace = torch.empty(size, dtype=torch.uint8)
        context.workspace, context.workspace_bytes = workspace.data_ptr(), size
        with self._device(*self.begin_call(args, workspace)):
            self.launch(entry, args, context)

    def begin_call(self, args: ctypes.Structure, workspace: torch.Tensor) -> Bounds:
        # All ones is NaN in every format, so whatever is read before it is written shows.
        workspace.fill_(0xFF)
        read, updated, produced = footprint(args)
        for ranges in (merged([*read, *updated]), merged([*updated, *produced])):
            self.least_bytes += int((ranges[:, 1] - ranges[:, 0]).sum())
        for begin, end in merged(produced).tolist():
            ctypes.memset(begin, 0xFF, end - begin)
        return read, [*updated, *produced, tensor_ranges(workspace)]

    def launch_kernel(
        self, kernel: str, *tensors: torch.Tensor, blocks: int = 1, threads: int, shared: int = 0
    ) -> None:
        """Run a kernel that has no host code, and whose parameters are all pointers."""
        pointers = [c_void_p(tensor.data_ptr()) for tensor in tensors]
        bounds: Bounds = [], [tensor_ranges(tensor) for tensor in tensors]
        self.launch_within(bounds, kernel, pointers, blocks, threads, shared, reserves=False)

    def launch_within(
        self,
        bounds: Bounds,
        kernel: str,
        values: list[Any],
        blocks: int,
        threads: int,
        shared: int,
        *,
        reserves: bool = True,
    ) -> None:
        """Run a kernel that has no host code, on parameters that are ctypes values."""
        arguments = (c_void_p * len(values))(*map(ctypes.addressof, values))
        with self._device(*bounds):
            status = self.library.emulator_launch(
                kernel.encode(), blocks, threads, arguments, shared, reserves
            )
            _check_runtime(self.library, status)

    @contextmanager
    def _device(self, read: Sequence[Ranges], written: Sequence[Ranges]) -> Iterator[None]:
        lists = merged([*read, *written]), merged(written)
        tables = [x for t in lists for x in (c_void_p(t.ctypes.data), c_size_t(len(t)))]
        chip = (c_int * len(astuple(self.chip)))(*astuple(self.chip))
        self.library.emulator_begin(self.module, chip, int(self.mode), *tables)
        yield
        for line in self.library.emulator_log().decode().splitlines():
            kernel, *numbers = line.split()
            self.launches.append(Launch(kernel, *map(int, numbers)))
