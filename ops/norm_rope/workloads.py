"""The workloads of the norm with rope."""

import torch

from ..runtime.gating.case import BF16
from ..runtime.gating.uses import HEADLINE, TINY, shape
from ..runtime.gating.workload import Limit, Workload, copy_limit, cpu_floors
from . import norm_rope, reference


class NormRope(Workload):
    operator = "norm_rope"
    functions = norm_rope, reference.norm_rope
    floors = cpu_floors(portable=0.02, avx2=0.1, avx512=0.1, avx512bf16=0.1)

    def __init__(self, tokens: int, heads: int, width: int, device: torch.device) -> None:
        x = torch.randn(tokens, heads, width, dtype=BF16, device=device)
        cos, sin = torch.rand(2, tokens, width // 8, dtype=BF16, device=device)
        super().__init__(x, None, cos, sin, 1e-6)

    def limit(self) -> Limit:
        return copy_limit(self.arguments[0])


SHAPES = {
    "rope/flash-queries": shape(HEADLINE, NormRope, 256, 64, 512),
    "rope/tiny": shape(TINY, NormRope, 1, 1, 16),
}
