"""Every workload that is timed or counted, by `prefillkit bench`, the benchmarks and the gates."""

import torch

from prefillkit.ops.runtime import of_each_operator
from prefillkit.ops.runtime.gating.uses import Shape
from prefillkit.ops.runtime.gating.uses import Use as Use
from prefillkit.ops.runtime.gating.workload import Workload

SHAPES: dict[str, Shape] = {
    name: each for module in of_each_operator("workloads") for name, each in module.SHAPES.items()
}


def names_for(use: Use) -> list[str]:
    return [name for name, each in SHAPES.items() if each.use & use]


def build(name: str, device: torch.device) -> Workload:
    torch.manual_seed(0)
    return SHAPES[name].build(device)
