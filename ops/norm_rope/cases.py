"""Accuracy cases for the norm with rope."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..runtime.gating.case import BF16, DTYPE_NAMES, FP32, Case, Trial, placed
from ..runtime.gating.summed import SUM, error, widened
from . import norm_rope, reference


@dataclass(frozen=True)
class Rope:
    shape: tuple[int, int, int] = (7, 3, 70)
    turned: int = 38
    dtype: torch.dtype = BF16
    eps: float | None = 1e-6
    weighted: bool = True
    spread: float = 3
    layout: str = "dense"
    weight_offset: float = 0.0
    halves: bool = False

    def named(self, name: str, *, large: bool = False) -> Case:
        return Case(f"rope/{name}", "norm_rope", torch.Size(self.shape).numel(), self.build, large)

    def build(self) -> Trial:
        x = (torch.randn(self.shape) * self.spread).to(self.dtype)
        weight = torch.randn(self.shape[2]) if self.weighted else None
        # Unrelated values, so that no mix-up among them goes unseen.
        cos, sin = (torch.rand(2, len(x), self.turned) * 2 - 1).to(self.dtype)
        options = self.eps, self.weight_offset, self.halves
        wide = widened([x, weight, cos, sin, *options])
        exact = reference.norm_rope(*wide)
        normed = reference.norm_rope(wide[0], wide[1], cos[:, :0], sin[:, :0], *options)
        slack = SUM * normed.abs().amax(-1, keepdim=True)

        def trial(device: torch.device) -> float:
            heads = placed(x, device, self.layout)
            scales = weight if weight is None else weight.to(device)
            out = norm_rope(heads, scales, cos.to(device), sin.to(device), *options)
            return error("out", out, exact, slack, self.dtype)

        return trial


def cases() -> Iterator[Case]:
    for dtype, name in DTYPE_NAMES.items():
        yield Rope(dtype=dtype).named(name)
        yield Rope((5, 64, 512), 64, dtype, weighted=False).named(f"{name}-queries")
        yield Rope((5, 64, 128), 64, dtype, None, weighted=False).named(f"{name}-no-norm")
        yield Rope(dtype=dtype, halves=True).named(f"{name}-halves")
        yield Rope((5, 8, 256), 64, dtype, weight_offset=1.0, halves=True).named(f"{name}-qwen")
    yield Rope((3, 2, 6), 6, eps=None, weighted=False, halves=True).named("all-halves")
    yield Rope(dtype=FP32, spread=1e-3).named("near-eps")
    yield Rope(eps=None).named("weight-alone")
    for shape, turned in (
        ((1, 1, 1), 0),
        ((2, 1, 2), 2),
        ((3, 2, 33), 32),
        ((0, 2, 8), 2),
        ((2, 0, 8), 2),
    ):
        yield Rope(shape, turned).named("x".join(map(str, shape)))
    for layout in ("sliced", "unaligned", "transposed", "far"):
        yield Rope(layout=layout).named(f"rows-{layout}")
    yield Rope((256, 128, 512), 64).named("large/pro-queries", large=True)
