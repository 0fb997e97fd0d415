"""The widening Linear's workloads."""

import torch

from ..runtime.gating.case import BF16
from ..runtime.gating.uses import HEADLINE, TIMED, TINY, shape
from ..runtime.gating.workload import Limit, Workload, cpu_floors, matmul_limit
from . import reference, widening_linear


class WideningLinear(Workload):
    operator = "widening_linear"
    functions = widening_linear, reference.widening_linear
    floors = cpu_floors(portable=0.05, avx2=0.12, avx512=0.12, avx512bf16=0.12)

    def __init__(self, tokens: int, inputs: int, outputs: int, device: torch.device) -> None:
        x, weight = (torch.randn(n, inputs, dtype=BF16, device=device) for n in (tokens, outputs))
        super().__init__(x, weight, None)

    def limit(self) -> Limit:
        x, weight, _ = self.arguments
        return matmul_limit(len(x) * weight.numel(), x.device)


SHAPES = {
    "linear/0.8B-64": shape(HEADLINE, WideningLinear, 64, 1024, 6144),
    "linear/0.8B-16": shape(TIMED, WideningLinear, 16, 3584, 1024),
    "linear/tiny": shape(TINY, WideningLinear, 1, 16, 16),
}
