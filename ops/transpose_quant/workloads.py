"""The quantiser's workloads."""

import torch
from torch import Tensor

from ..runtime.gating.case import BF16
from ..runtime.gating.uses import CUDA, GPU, HEADLINE, TIMED, TINY, shape
from ..runtime.gating.workload import Limit, Workload, copy_limit, cpu_floors
from . import fused_transpose_split_quant, reference


class Quantisation(Workload):
    operator = "fused_transpose_split_quant"
    floors = cpu_floors(portable=0.04, avx2=0.12, avx512=0.12, avx512bf16=0.12)

    def __init__(self, counts: list[int], columns: int, device: torch.device) -> None:
        self.x, self.counts = torch.randn(sum(counts), columns, dtype=BF16, device=device), counts

    def run(self) -> tuple[list[Tensor], list[Tensor]]:
        return fused_transpose_split_quant(self.x, self.counts)

    def plain(self) -> tuple[list[Tensor], list[Tensor]]:
        return reference.fused_transpose_split_quant(self.x, self.counts)

    def limit(self) -> Limit:
        # A copy moves 4 bytes an element. This moves 3, and a 4-byte scale for each 128.
        return copy_limit(self.x, (3 + 4 / 128) / 4)


SHAPES = {
    "quant/4096x7168": shape(HEADLINE, Quantisation, [1024, 256, 1536, 384, 896], 7168),
    "quant/8192x2048": shape(TIMED, Quantisation, [128, 384] * 16, 2048),
    "quant/4096x4096": shape(TIMED, Quantisation, [2048, 2048], 4096),
    "quant/65536x7168": shape(GPU, Quantisation, [128, 384] * 128, 7168),
    "quant/2048x7168": shape(CUDA, Quantisation, [512, 128, 0, 1408], 7168),
    "quant/200-experts": shape(CUDA, Quantisation, [128] * 200, 128),
    "quant/tiny": shape(TINY, Quantisation, [128], 16),
}
