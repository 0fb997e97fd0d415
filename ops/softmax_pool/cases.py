"""Accuracy cases for the compressor's pooling."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..runtime.gating.case import BF16, DTYPE_NAMES, FP32, Case, Trial, placed
from ..runtime.gating.summed import SUM, error, widened
from . import reference, softmax_pool


@dataclass(frozen=True)
class Pool:
    groups: int = 5
    rate: int = 4
    width: int = 37
    overlaps: bool = True
    dtype: torch.dtype = BF16
    spread: float = 2
    layout: str = "dense"

    def named(self, name: str, *, large: bool = False) -> Case:
        cost = self.groups * self.rate * self.width
        return Case(f"pool/{name}", "softmax_pool", cost, self.build, large)

    def build(self) -> Trial:
        parts = 1 + self.overlaps
        groups = torch.randn(2, self.groups, parts * self.rate, 2 * parts * self.width)
        groups = (groups * self.spread).to(self.dtype)
        bias, opens = torch.randn(self.rate, parts * self.width), torch.rand(2, self.groups) < 0.4
        largest = groups.double().abs().amax(2).amax(-1, keepdim=True)
        if self.overlaps:
            groups[:, :, : self.rate][opens] = torch.nan
        exact = reference.softmax_pool(*widened([groups, bias, opens]))

        def trial(device: torch.device) -> float:
            out = softmax_pool(
                placed(groups, device, self.layout), bias.to(device), opens.to(device)
            )
            # A gate is rounded when its bias is added, so the weights' error grows with it too.
            return error("out", out, exact, SUM * largest * (1 + largest / 16), self.dtype)

        return trial


def cases() -> Iterator[Case]:
    for dtype, name in DTYPE_NAMES.items():
        yield Pool(dtype=dtype).named(name)
        yield Pool(2, 128, 512, False, dtype).named(f"{name}-ratio128")
    yield Pool(9, 4, 1100, dtype=FP32).named("many-channels")
    yield Pool(dtype=FP32, spread=200).named("huge-gates")
    yield Pool(1, 1, 1).named("smallest")
    yield Pool(0).named("no-groups")
    for layout in ("sliced", "unaligned", "transposed", "far"):
        yield Pool(layout=layout).named(f"rows-{layout}")
    yield Pool(512, 4, 512).named("large/flash", large=True)
