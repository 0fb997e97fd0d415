"""How much memory each operator moves in the emulator, against the least that it could."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from ci.emulators.cuda import EmulatedGpu
from prefillkit.bench.workloads import Convolution, DeltaRule, DeltaUpdate, Quantisation, Workload
from prefillkit.ops.runtime.selection import route_cpu_tensors

_SECTOR_BYTES = 32
_RAGGED = [350, 13, 301, 1, 95, 263]


@dataclass(frozen=True)
class Budget:
    build: Callable[[torch.device], Workload]
    #: Multiples of the least traffic. ci/emulators/cuda/memory.h defines the two levels.
    l2: float
    dram: float
    launches: int = 1


def _resuming(lengths: list[int], key_heads: int, heads: int, device: torch.device) -> Workload:
    workload = Convolution(lengths, key_heads, heads, device)
    workload.options["has_initial_state"] = True
    return workload


# The delta rule's budgets are what its algorithm moves, as docs/cuda.md explains, plus a little.
BUDGETS = {
    "quant, 2048 x 7168": Budget(partial(Quantisation, [512, 128, 0, 1408], 7168), 1.05, 1.05),
    "quant, 200 experts": Budget(partial(Quantisation, [128] * 200, 128), 1.05, 1.05),
    "conv, 2048 tokens, heads 8/24": Budget(partial(_resuming, [2048], 8, 24), 1.15, 1.15),
    "conv, ragged, heads 1/3": Budget(partial(_resuming, _RAGGED, 1, 3), 1.15, 1.15),
    "conv, decode of 64": Budget(partial(_resuming, [1] * 64, 8, 24), 1.15, 1.15),
    "delta, 512 tokens, heads 8/24": Budget(partial(DeltaRule, [512], 8, 24), 2.6, 1.45, 2),
    "delta, 2048 tokens, heads 1/3": Budget(partial(DeltaRule, [2048], 1, 3), 11.5, 4, 4),
    "update, decode of 4": Budget(partial(DeltaUpdate, [1] * 4, 8, 24), 1.05, 1.05),
}


@dataclass(frozen=True)
class Traffic:
    l2: float
    dram: float
    launches: int
    bank_conflicts: int

    def problems(self, budget: Budget) -> Iterator[str]:
        for level, moved, most in (("L2", self.l2, budget.l2), ("DRAM", self.dram, budget.dram)):
            if moved > most:
                yield f"{level} traffic is {moved:.3f} times the least, expected at most {most}"
        if self.launches != budget.launches:
            yield f"it takes {self.launches} launches, expected {budget.launches}"
        if self.bank_conflicts:
            yield f"shared memory has {self.bank_conflicts} bank conflicts, expected none"


def measure_traffic(workload: Workload, gpu: EmulatedGpu) -> Traffic:
    """`gpu` is a fresh one in Mode.COUNT_TRAFFIC."""
    with route_cpu_tensors(gpu, as_device=True):
        workload.run()
    least_sectors = gpu.least_bytes / _SECTOR_BYTES
    return Traffic(
        sum(launch.l2_sectors for launch in gpu.launches) / least_sectors,
        sum(launch.dram_sectors for launch in gpu.launches) / least_sectors,
        len(gpu.launches),
        sum(launch.bank_conflicts for launch in gpu.launches),
    )
