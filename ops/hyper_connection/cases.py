"""Accuracy cases for the hyper-connections."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime.gating.case import BF16, DTYPE_NAMES, FP32, Case, Trial, placed
from ..runtime.gating.summed import SUM, error, widened
from . import hyper_collapse, hyper_expand, reference

#: What a gate may be off by, for logits of about unit size. Gates are at most 2.
_GATE = 4e-6


@dataclass(frozen=True)
class Hyper:
    shape: tuple[int, int, int] = (19, 4, 70)
    dtype: torch.dtype = BF16
    mixes: bool = True
    iterations: int = 20
    spread: float = 2
    #: Large, so that each place where it is added shows.
    eps: float = 1e-3
    bases: float = 1
    layout: str = "dense"

    def named(self, name: str, *, large: bool = False) -> Iterator[Case]:
        cost = torch.Size(self.shape).numel()
        yield Case(
            f"collapse/{name}", "hyper_collapse", cost, self.collapse, large, {"dtype": self.dtype}
        )
        yield Case(
            f"expand/{name}", "hyper_expand", cost, self.expand, large, {"dtype": self.dtype}
        )

    def streams(self) -> Tensor:
        return (torch.randn(self.shape) * self.spread).to(self.dtype)

    def collapse(self) -> Trial:
        streams, (_, n, width) = self.streams(), self.shape
        logits = n * (n + 2) if self.mixes else n
        projection, base = torch.randn(logits, n * width) / (n * width) ** 0.5, torch.randn(logits)
        weights = projection, base * self.bases, torch.rand(3 if self.mixes else 1) + 0.5
        options = self.iterations, 1e-6, self.eps
        exact, mixing = reference.hyper_collapse(*widened([streams, *weights, *options]))
        # A logit is rounded in proportion to its size.
        slack = torch.tensor(_GATE * self.bases)

        def trial(device: torch.device) -> float:
            projection, base, scale = (t.to(device) for t in weights)
            rows = placed(streams, device, self.layout)
            out, gates = hyper_collapse(rows, projection, base, scale, *options)
            return max(
                error("out", out, exact, slack * streams.double().abs().sum(1), self.dtype),
                error("mixing", gates, mixing, slack, FP32),
            )

        return trial

    def expand(self) -> Trial:
        streams, (tokens, n, _) = self.streams(), self.shape
        others = self.streams()[:, 0], torch.rand(tokens, n), torch.rand(tokens, n, n)
        wide = widened([streams, *others])
        exact, terms = (reference.hyper_expand(*map(f, wide)) for f in (torch.clone, torch.abs))

        def trial(device: torch.device) -> float:
            out = hyper_expand(*(placed(t, device, self.layout) for t in (streams, *others)))
            return error("out", out, exact, SUM * terms, self.dtype)

        return trial


def cases() -> Iterator[Case]:
    for dtype, name in DTYPE_NAMES.items():
        yield from Hyper(dtype=dtype).named(name)
        yield from Hyper((3, 4, 4096), dtype, eps=1e-6).named(f"{name}-flash")
    yield from Hyper((35, 4, 300), mixes=False).named("head")
    yield from Hyper(dtype=FP32, spread=1e-3, iterations=1).named("near-eps")
    yield from Hyper(dtype=FP32, bases=100).named("huge-logits")
    for shape in ((1, 1, 1), (17, 8, 33), (2, 3, 257), (0, 4, 8)):
        yield from Hyper(shape, iterations=3).named("x".join(map(str, shape)))
    for layout in ("sliced", "unaligned", "transposed", "far"):
        yield from Hyper(layout=layout).named(f"rows-{layout}")
    yield from Hyper((512, 4, 7168)).named("large/pro", large=True)
