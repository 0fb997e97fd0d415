"""The softmax pooling's workloads."""

import torch

from ..runtime.gating.case import BF16
from ..runtime.gating.uses import HEADLINE, TIMED, TINY, shape
from ..runtime.gating.workload import Limit, Workload, copy_limit, cpu_floors
from . import reference, softmax_pool


class Pool(Workload):
    operator = "softmax_pool"
    functions = softmax_pool, reference.softmax_pool
    floors = cpu_floors(portable=0.01, avx2=0.05, avx512=0.05, avx512bf16=0.05)

    def __init__(
        self, count: int, rate: int, width: int, device: torch.device, *, parts: int = 1
    ) -> None:
        rows = torch.randn(1, (count + parts - 1) * rate, 2 * parts * width, device=device)
        bias = torch.randn(rate, parts * width, device=device)
        opens = torch.arange(count, device=device)[None] == 0
        super().__init__(rows.to(BF16).unfold(1, parts * rate, rate).mT, bias, opens)

    def limit(self) -> Limit:
        groups, bias, _ = self.arguments
        # It reads each row once, and writes little.
        return copy_limit(groups[:, :, : len(bias)].contiguous(), 0.5)


SHAPES = {
    "pool/flash-ratio4": shape(HEADLINE, Pool, 512, 4, 512, parts=2),
    "pool/flash-ratio128": shape(TIMED, Pool, 32, 128, 512),
    "pool/tiny": shape(TINY, Pool, 1, 4, 16),
}
