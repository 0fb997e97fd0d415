"""The workloads of the Linear layers and the experts."""

import torch

from ..runtime.gating.case import BF16
from ..runtime.gating.uses import HEADLINE, TIMED, TINY, shape
from ..runtime.gating.workload import (
    Limit,
    Workload,
    copy_limit,
    cpu_floors,
    int8_matmul_limit,
    matmul_limit,
)
from . import linear, reference, round_rows, routed_experts
from .samples import moved, random_weight


class Linear(Workload):
    operator = "linear"
    functions = linear, reference.linear
    floors = cpu_floors(portable=0.05, avx2=0.2, avx512=0.4, avx512bf16=0.4)

    def __init__(
        self, format: str, tokens: int, inputs: int, outputs: int, device: torch.device
    ) -> None:
        x = torch.randn(tokens, inputs, dtype=BF16)
        super().__init__(*moved(device, x, *random_weight(format, outputs, inputs)))
        self._format = format

    def limit(self) -> Limit:
        x, weight, _ = self.arguments
        if self._format == "int8":
            return int8_matmul_limit(x.numel() * len(weight), x.device)
        return matmul_limit(x.numel() * len(weight), x.device, bf16_dots=True)


class DecodeLinear(Linear):
    floors = cpu_floors(portable=0.006, avx2=0.05, avx512=0.1, avx512bf16=0.1)

    def limit(self) -> Limit:
        return copy_limit(self.arguments[1].view(torch.uint8))


class Experts(Workload):
    operator = "routed_experts"
    functions = routed_experts, reference.routed_experts
    floors = cpu_floors(portable=0.04, avx2=0.15, avx512=0.3, avx512bf16=0.3)

    def __init__(
        self, format: str, tokens: int, hidden: int, width: int, experts: int, device: torch.device
    ) -> None:
        shares, choices = torch.rand(tokens, experts).topk(min(experts, 8))
        shapes = (width, hidden), (width, hidden), (hidden, width)
        weights, scales = zip(*(random_weight(format, experts, *s) for s in shapes), strict=True)
        x = torch.randn(tokens, hidden, dtype=BF16)
        super().__init__(*moved(device, x, choices, shares, *weights, *scales))

    def limit(self) -> Limit:
        x, choices, _, gate, *_ = self.arguments
        products = 3 * choices.numel() * x.shape[1] * gate.shape[1]
        return matmul_limit(products, x.device, bf16_dots=True)


class Rounding(Workload):
    operator = "round_rows"
    functions = round_rows, reference.round_rows
    floors = cpu_floors(portable=0.01, avx2=0.02, avx512=0.04, avx512bf16=0.04)

    def __init__(self, tokens: int, inputs: int, device: torch.device) -> None:
        super().__init__(torch.randn(tokens, inputs, dtype=BF16, device=device))

    def limit(self) -> Limit:
        return copy_limit(self.arguments[0])


SHAPES = {
    "linear/0.8B-512": shape(HEADLINE, Linear, "bf16", 512, 1024, 6144),
    "linear/0.8B-64": shape(TIMED, Linear, "bf16", 64, 1024, 6144),
    "linear/0.8B-int8-512": shape(TIMED, Linear, "int8", 512, 1024, 6144),
    "linear/tiny": shape(TINY, Linear, "bf16", 1, 16, 16),
    "packed/flash-fp4-1": shape(TIMED, DecodeLinear, "fp4", 1, 4096, 2048),
    "packed/flash-fp8-1": shape(TIMED, DecodeLinear, "fp8", 1, 4096, 2048),
    "packed/flash-fp4-48": shape(TIMED, Linear, "fp4", 48, 2048, 4096),
    # Each expert gets the tokens that it would in a prompt of 2,048.
    "experts/35B": shape(HEADLINE, Experts, "bf16", 128, 2048, 512, 16),
    "experts/tiny": shape(TINY, Experts, "bf16", 1, 16, 16, 2),
    "round/0.8B": shape(HEADLINE, Rounding, 2048, 1024),
    "round/tiny": shape(TINY, Rounding, 1, 64),
}
