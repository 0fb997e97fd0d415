"""The packed Linear's workloads."""

import torch

from ..runtime.gating.case import BF16
from ..runtime.gating.uses import HEADLINE, TIMED, TINY, shape
from ..runtime.gating.workload import Limit, Workload, cpu_floors, matmul_limit
from . import packed_linear, reference


class PackedLinear(Workload):
    operator = "packed_linear"
    functions = packed_linear, reference.packed_linear
    floors = cpu_floors(portable=0.005, avx2=0.04, avx512=0.04, avx512bf16=0.04)

    def __init__(
        self, tokens: int, inputs: int, outputs: int, bits: int, device: torch.device
    ) -> None:
        x = torch.randn(tokens, inputs, dtype=BF16, device=device)
        if bits == 4:
            weight = torch.randint(256, (outputs, inputs // 2), device=device).byte()
            blocks = outputs, -(-inputs // 32)
        else:
            weight = torch.randn(outputs, inputs, device=device).to(torch.float8_e4m3fn)
            blocks = -(-outputs // 128), -(-inputs // 128)
        super().__init__(x, weight, torch.randint(118, 124, blocks, device=device).byte())

    def limit(self) -> Limit:
        x, weight, _ = self.arguments
        return matmul_limit(x.numel() * len(weight), x.device)


SHAPES = {
    "packed/flash-fp4-1": shape(HEADLINE, PackedLinear, 1, 4096, 2048, 4),
    "packed/flash-fp8-1": shape(TIMED, PackedLinear, 1, 4096, 2048, 8),
    "packed/flash-fp4-48": shape(TIMED, PackedLinear, 48, 2048, 4096, 4),
    "packed/tiny": shape(TINY, PackedLinear, 1, 32, 16, 4),
}
