"""Accuracy cases for index_topk, whose choice may differ from float64's only among near ties."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..runtime.gating import case
from ..runtime.gating.case import BF16, DTYPE_NAMES, FP32, Case, Mismatch, Trial, placed
from . import index_topk, reference
from .reference import scores_of

#: A near tie, as a share of the largest sum of magnitudes in the query's range.
_BAND = 2**-18


@dataclass(frozen=True)
class Topk:
    queries: int = 21
    heads: int = 4
    size: int = 32
    keys: int = 400
    k: int = 30
    dtype: torch.dtype = BF16
    #: "normal"; "integers", whose scores are exact and often tie; or "rising".
    values: str = "normal"
    layout: str = "dense"

    def named(self, name: str, *, large: bool = False) -> Case:
        cost = self.queries * self.keys * self.heads
        return Case(f"topk/{name}", "index_topk", cost, self.build, large, {"dtype": self.dtype})

    def draw(self) -> dict[str, Any]:
        q, keys = (
            torch.randn(self.queries, self.heads, self.size),
            torch.randn(self.keys, self.size),
        )
        weights = torch.randn(self.queries, self.heads)
        if self.values == "integers":
            q, keys, weights = (q / 2).round(), (keys / 2).round(), weights.round()
        elif self.values == "rising":
            q, keys, weights = (
                q.abs(),
                keys[:1].abs() * torch.arange(self.keys)[:, None],
                weights.abs(),
            )
        # The first and last key are in no range.
        ranges = torch.randint(max(self.keys - 1, 1), (self.queries, 2)).sort().values
        ranges[::3, 0], ranges[::3, 1] = 0, max(self.keys - 2, 0)
        keys[:1] = keys[-1:] = torch.nan
        rows = {"q": q.to(self.dtype), "keys": keys.to(self.dtype)}
        return rows | {"weights": weights, "key_range": ranges + bool(self.keys), "k": self.k}

    def build(self) -> Trial:
        call = self.draw()
        wide: dict[str, Any] = {name: call[name].double() for name in ("q", "keys")}
        exact = reference.index_topk(**call | wide)

        def trial(device: torch.device) -> float:
            laid_out: dict[str, Any] = {
                name: placed(call[name], device, self.layout) for name in wide
            }
            out = index_topk(**case.on_device(call, device) | laid_out).cpu()
            case.require_like("out", out, exact.shape, torch.int32)
            if self.values == "integers":
                case.require_same("out", out, exact)
            differing = (out != exact).any(1).nonzero().flatten().tolist()
            return case.worst(*(_share_of_band(call | wide, t, out[t]) for t in differing))

        return trial


def _share_of_band(call: dict[str, Any], t: int, chosen: Tensor) -> Tensor:
    start, end = call["key_range"][t].tolist()
    rows = chosen.long() - start
    if (rows.diff() <= 0).any() or rows[0] < 0 or rows[-1] >= end - start:
        raise Mismatch(f"query {t} chose {chosen.tolist()}, expected ascending rows of its range")
    operands = call["q"][t], call["keys"][start:end], call["weights"][t]
    scores, band = scores_of(*operands), _BAND * scores_of(*map(torch.abs, operands)).max()
    bar = scores.topk(len(rows)).values[-1]
    passed_over = scores.index_fill(0, rows, -torch.inf)
    share: Tensor = torch.maximum(bar - scores[rows].min(), passed_over.max() - bar) / band
    return share


def cases() -> Iterator[Case]:
    for dtype, name in DTYPE_NAMES.items():
        for values in ("normal", "integers"):
            yield Topk(dtype=dtype, values=values).named(f"{name}-{values}")
        yield Topk(9, 64, 128, 1500, 512, dtype).named(f"{name}-flash")
    for heads, size in ((0, 8), (1, 1), (2, 16), (7, 33), (10, 100), (65, 20), (3, 512)):
        yield Topk(heads=heads, size=size, values="integers").named(f"heads-{heads}-size-{size}")
    for k in (0, 1, 2, 397, 398, 399, 1000):
        yield Topk(k=k, values="integers").named(f"k-{k}")
    for layout in ("sliced", "unaligned", "transposed", "far"):
        yield Topk(layout=layout).named(f"rows-{layout}")
    yield Topk(dtype=FP32, values="rising").named("rising-scores")
    yield Topk(1, keys=5000).named("decode")
    yield Topk(0).named("no-queries")
    yield Topk(keys=0).named("no-keys")
    yield Topk(64, 64, 128, 8192, 1024).named("large/pro", large=True)
    yield Topk(2, 64, 128, 262144, 512).named("large/million-tokens", large=True)
