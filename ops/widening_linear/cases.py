"""Accuracy cases for the widening Linear, whose outputs are summed in fp32 and rounded once."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..runtime.gating.case import BF16, DTYPE_NAMES, Case, Trial, placed
from ..runtime.gating.summed import SUM, error
from . import reference, widening_linear


@dataclass(frozen=True)
class Linear:
    tokens: int = 20
    inputs: int = 70
    outputs: int = 45
    dtype: torch.dtype = BF16
    bias: bool = True
    layout: str = "dense"

    def named(self, name: str, *, large: bool = False) -> Case:
        cost = self.inputs * self.outputs
        return Case(f"linear/{name}", "widening_linear", cost, self.build, large)

    def build(self) -> Trial:
        x, weight = (
            torch.randn(n, self.inputs).to(self.dtype) for n in (self.tokens, self.outputs)
        )
        bias = (torch.randn(self.outputs) * self.bias).to(self.dtype)
        wide = [t.double() for t in (x, weight, bias)]
        exact, terms = (reference.widening_linear(*map(f, wide)) for f in (torch.clone, torch.abs))

        def trial(device: torch.device) -> float:
            rows, matrix = (placed(t, device, self.layout) for t in (x, weight))
            out = widening_linear(rows, matrix, bias.to(device) if self.bias else None)
            return error("out", out, exact, SUM * terms, self.dtype)

        return trial


def cases() -> Iterator[Case]:
    for dtype, name in DTYPE_NAMES.items():
        yield Linear(dtype=dtype).named(name)
        yield Linear(140, 1100, 1030, dtype, bias=False).named(f"{name}-many-blocks")
        yield Linear(3, 1100, 1030, dtype).named(f"{name}-decode")
    for sizes in (
        (1, 1, 1),
        (3, 513, 7),
        (16, 32, 16),
        (17, 5, 513),
        (49, 64, 3),
        (0, 8, 8),
        (4, 0, 8),
    ):
        yield Linear(*sizes).named("x".join(map(str, sizes)))
    for layout in ("sliced", "unaligned", "transposed", "far"):
        yield Linear(layout=layout).named(f"rows-{layout}")
        yield Linear(2, layout=layout).named(f"decode-rows-{layout}")
    yield Linear(128, 17408, 5120).named("large/27B-mlp", large=True)
