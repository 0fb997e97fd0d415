"""How much memory each operator moves in the emulator, against the least that it could."""

from collections.abc import Iterator
from dataclasses import dataclass

from ci.emulators.cuda import H100, EmulatedGpu
from prefillkit.ops.runtime.gating.workload import Workload
from prefillkit.ops.runtime.library.selection import route_cpu_tensors

SECTOR_BYTES = 32


@dataclass(frozen=True)
class Budget:
    #: Multiples of the least traffic. ci/emulators/cuda/memory.h defines the two levels.
    l2: float
    dram: float
    launches: int = 1
    #: Of the emulated chip. With few, a workload small enough to emulate fills it as prefill does.
    multiprocessors: int = H100.multiprocessors


# Budgets well above 1 are what the algorithm moves, plus a little.
BUDGETS = {
    "quant/2048x7168": Budget(1.05, 1.05),
    "quant/200-experts": Budget(1.05, 1.05),
    "conv/27B-tp2-resumed": Budget(1.15, 1.15),
    "conv/27B-tp16-ragged": Budget(1.15, 1.15),
    "conv/27B-tp2-decode64": Budget(1.15, 1.15),
    # Both launches read q and k, and the second again for each half of each value head. Segments
    # spend more, to use multiprocessors that would be idle.
    "delta/27B-tp2-512": Budget(2.6, 1.45, 2),
    "delta/27B-tp16": Budget(11.5, 4, 4),
    "update/27B-tp2-batch4": Budget(1.05, 1.05),
    "norm/27B-tp2-gated-64": Budget(1.05, 1.05),
    # Each block asks for the weights again. On a GPU, L1 should answer most of that.
    "norm/27B-32": Budget(1.55, 1.05),
    "norm/0.8B-mlp-32": Budget(1.05, 1.05),
    # Each block fetches its own rows from L2, however many queries share them.
    "sparse/flash-4K": Budget(1.9, 1.05, multiprocessors=2),
    "sparse/flash-tp2-4K-ratio128": Budget(2.2, 1.05, multiprocessors=2),
    "sparse/flash-tp8-4K-ratio128": Budget(3.2, 1.05, multiprocessors=2),
    "sparse/flash-2K-decode": Budget(5.7, 2.8, 2),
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
    least_sectors = gpu.least_bytes / SECTOR_BYTES
    return Traffic(
        sum(launch.l2_sectors for launch in gpu.launches) / least_sectors,
        sum(launch.dram_sectors for launch in gpu.launches) / least_sectors,
        len(gpu.launches),
        sum(launch.bank_conflicts for launch in gpu.launches),
    )
