"""The workloads of scale."""

import torch

from ..runtime.gating.uses import HEADLINE, TINY, shape
from ..runtime.gating.workload import Limit, Workload, copy_limit, cpu_floors
from . import reference, scale


class Scale(Workload):
    operator, functions = "scale", (scale, reference.scale)
    floors = cpu_floors(portable=0.2)

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(torch.randn(size, device=device), 3.0)

    def limit(self) -> Limit:
        return copy_limit(self.arguments[0])


SHAPES = {"scale/4K": shape(HEADLINE, Scale, 4096), "scale/tiny": shape(TINY, Scale, 1)}
