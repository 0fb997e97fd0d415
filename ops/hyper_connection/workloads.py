"""The hyper-connections' workloads."""

import torch

from ..runtime.gating.case import BF16
from ..runtime.gating.uses import HEADLINE, TINY, shape
from ..runtime.gating.workload import Limit, Workload, copy_limit, cpu_floors, matmul_limit
from . import hyper_collapse, hyper_expand, reference

_STREAMS = 4


class Collapse(Workload):
    operator = "hyper_collapse"
    functions = hyper_collapse, reference.hyper_collapse
    floors = cpu_floors(portable=0.03, avx2=0.08, avx512=0.1, avx512bf16=0.1)

    def __init__(self, tokens: int, width: int, device: torch.device) -> None:
        streams = torch.randn(tokens, _STREAMS, width, dtype=BF16, device=device)
        projection = torch.randn(_STREAMS * (_STREAMS + 2), _STREAMS * width, device=device) / 100
        base, scale = torch.randn(len(projection), device=device), torch.ones(3, device=device)
        super().__init__(streams, projection, base, scale, 20, 1e-6, 1e-6)

    def limit(self) -> Limit:
        streams, projection, *_ = self.arguments
        return matmul_limit(len(streams) * projection.numel(), streams.device)


class Expand(Workload):
    operator = "hyper_expand"
    functions = hyper_expand, reference.hyper_expand
    floors = cpu_floors(portable=0.02, avx2=0.1, avx512=0.1, avx512bf16=0.1)

    def __init__(self, tokens: int, width: int, device: torch.device) -> None:
        streams = torch.randn(tokens, _STREAMS, width, dtype=BF16, device=device)
        comb = torch.rand(tokens, _STREAMS, _STREAMS, device=device)
        super().__init__(
            streams, torch.randn_like(streams[:, 0]), torch.rand_like(comb[:, 0]), comb
        )

    def limit(self) -> Limit:
        # It reads the update too.
        return copy_limit(self.arguments[0], 1 + 0.5 / _STREAMS)


SHAPES = {
    "collapse/flash": shape(HEADLINE, Collapse, 256, 4096),
    "collapse/tiny": shape(TINY, Collapse, 1, 16),
    "expand/flash": shape(HEADLINE, Expand, 256, 4096),
    "expand/tiny": shape(TINY, Expand, 1, 16),
}
