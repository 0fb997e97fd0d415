"""The Ascend kernels without an NPU. They run on Huawei's CPU simulator, or on our models."""

import ctypes
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path

import torch

from prefillkit.ops.runtime.library.abi import DTYPE_CODES, Context, TensorView
from prefillkit.ops.runtime.library.backend import Backend

from ..cpu.relayed import extent
from .build import Route, build_library

_library = cache(build_library)

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_WRITTEN = ("out", "conv_states", "final_state", "states")
#: The roles of model/global.cpp's regions.
_INPUT, _OUTPUT, _WORKSPACE = range(3)
#: All ones is a NaN in every float type.
_POISON = 0xFF


@dataclass(frozen=True)
class CoreCounters:
    """What one core did in a launch."""

    tensor_bytes: int
    workspace_bytes: int
    #: Vector repeats, or the cube's 16 x 16 x 16 products.
    work: int
    #: The work of the longest chain of cores that wait for each other, up to this one's last.
    path: int


class EmulatedNpu(Backend):
    """Serves CPU tensors on a chip of `blocks` AI cores. Faults raise RuntimeError."""

    def __init__(self, route: Route, blocks: int = 2, path: Path | None = None) -> None:
        super().__init__(path or _library(route))
        self.route = route
        self.blocks = blocks
        self.chip = "Ascend910B2"
        self.planted_fault = 0
        #: 1 if the compiler makes a kernel without cube code a launch of vector cores alone.
        self.vectors_per_block = 2
        #: The AI cores that another stream's kernel holds until each launch is over.
        self.held_blocks = 0
        #: Unless it is zero, blocks start in any order and at any time.
        self.timing_seed = 0
        #: The models then count the same, but compute nothing, which is far quicker.
        self.only_counts = False
        #: Index arguments that break the contract may make cores race, though within bounds.
        self.checks_races = True
        #: A flat copy of the last call's `out`.
        self.output = torch.empty(0)
        self.library.pk_emulator_launches.restype = ctypes.c_int64

    @property
    def launches(self) -> int:
        return int(self.library.pk_emulator_launches())

    def replay(self) -> None:
        """Runs the last launch again, as a graph does. Its tensors and workspace must be alive."""
        self.context(torch.device("cpu"))
        self.library.pk_emulator_replay.restype = ctypes.c_char_p
        if problem := self.library.pk_emulator_replay():
            raise RuntimeError(problem.decode())

    def counters(self) -> list[CoreCounters]:
        """Of the model's last launch: for each block, its cube core and then its vector cores."""
        self.library.pk_model_counters.restype = ctypes.POINTER(ctypes.c_int64 * 4)
        rows = self.library.pk_model_counters()
        return [CoreCounters(*rows[core]) for core in range(3 * self.blocks)]

    def context(self, device: torch.device) -> Context:
        self.library.pk_emulator_configure(self.chip.encode(), self.blocks, self.planted_fault)
        self.library.pk_emulator_set_vectors_per_block(self.vectors_per_block)
        self.library.pk_emulator_contend(self.held_blocks, self.timing_seed)
        if self.route == "model":
            self.library.pk_model_only_count(self.only_counts)
        return super().context(device)

    def run(self, entry: str, args: ctypes.Structure, device: torch.device) -> None:
        context = self.context(device)
        size = self.workspace_bytes(entry, args, context)
        workspace = torch.full((size,), _POISON, dtype=torch.uint8)
        context.workspace, context.workspace_bytes = workspace.data_ptr(), size
        regions = [(workspace.data_ptr(), workspace.data_ptr() + size, _WORKSPACE)]
        for name, *_ in args._fields_:
            if isinstance(view := getattr(args, name), TensorView) and (span := extent(view)):
                role = _OUTPUT if name in _WRITTEN else _INPUT
                regions.append((view.data, view.data + span, role))
                if name in ("out", "final_state") and not self.only_counts:
                    ctypes.memset(view.data, _POISON, span)
        if self.route == "model":
            table = (ctypes.c_int64 * (3 * len(regions)))(*chain(*regions))
            self.library.pk_model_allow(table, len(regions), self.checks_races)
        self.launch(entry, args, context)
        self.output = torch.empty(0)
        if not self.only_counts and (span := extent(args.out)):
            copied = bytearray(ctypes.string_at(args.out.data, span))
            self.output = torch.frombuffer(copied, dtype=_DTYPES[args.out.dtype])
