"""Accuracy cases for sparse_attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from ..runtime.gating import case
from ..runtime.gating.attention_error import attention_error
from ..runtime.gating.case import BF16, DTYPE_NAMES, FP16, FP32, Case, Trial, placed
from . import reference, sparse_attention

_ROWS = ("q", "kv", "entries")


@dataclass(frozen=True)
class Attention:
    queries: int = 24
    heads: int = 4
    size: int = 64
    dtype: torch.dtype = BF16
    window: int = 20
    #: "indices", "range" or "none".
    selector: str = "indices"
    entries: int = 300
    chosen: int = 90
    magnitude: float = 1.0
    #: "normal" or "extreme".
    sinks: str = "normal"
    hides: bool = False
    scale: float | None = None
    layout: str = "dense"

    def named(self, name: str, *, large: bool = False) -> Case:
        cost = self.queries * self.heads * self.size
        call = {"dtype": self.dtype, "D": self.size}
        return Case(f"sparse/{name}", "sparse_attention", cost, self.build, large, call)

    def draw(self) -> dict[str, Any]:
        """A call in which query 1 sees nothing, and every row that no query sees is NaN."""
        count, ends = self.queries, torch.arange(self.queries) + self.window // 2 + 3
        window = torch.stack([(ends - self.window).clamp_min(2).minimum(ends), ends], dim=1)
        window[1:2] = 1
        kv = torch.randn(count + self.window // 2 + 4, self.size)
        kv[:2] = kv[-1] = torch.nan
        sinks = torch.randn(self.heads)
        if self.sinks == "extreme":
            sinks[:4] = torch.tensor([-torch.inf, -1e30, 8, 1e30])
        q = self.magnitude * torch.randn(count, self.heads, self.size)
        call: dict[str, Any] = {
            "q": q,
            "kv": kv,
            "window": window,
            "sinks": sinks,
            "scale": self.scale,
        }
        if self.hides:
            call["kv_valid"] = valid = torch.rand(len(kv)) < 0.7
            kv[~valid] = torch.nan
        if self.selector != "none":
            call["entries"] = entries = torch.randn(self.entries, self.size)
            entries[:1] = entries[-1:] = torch.nan
            inner = max(self.entries - 2, 0)
            if self.selector == "range":
                ranges = torch.randint(inner + 1, (count, 2)).sort().values + bool(self.entries)
                ranges[1:2] = 0
                call["entry_range"] = ranges
            else:
                indices = torch.randint(max(inner, 1), (count, self.chosen), dtype=torch.int32) + 1
                indices[torch.rand(indices.shape) < (0.1 if inner else 1)] = indices[1:2] = -1
                call["indices"] = indices
        return call | {name: call[name].to(self.dtype) for name in _ROWS if name in call}

    def build(self) -> Trial:
        call = self.draw()
        wide: dict[str, Any] = {name: call[name].double() for name in _ROWS if name in call}
        exact = reference.sparse_attention(**call | wide)
        rows = torch.cat([t for name, t in wide.items() if name != "q"]).nan_to_num()
        logits = (wide["q"][:64] @ rows.T).abs() * (self.scale or self.size**-0.5)
        largest = case.worst(logits)

        def trial(device: torch.device) -> float:
            laid_out: dict[str, Any] = {
                name: placed(call[name], device, self.layout) for name in wide
            }
            out = sparse_attention(**case.on_device(call, device) | laid_out).cpu()
            case.require_like("out", out, exact.shape, self.dtype)
            return attention_error(out, exact, largest)

        return trial


def cases() -> Iterator[Case]:
    for (dtype, name), selector in product(DTYPE_NAMES.items(), ("indices", "range", "none")):
        yield Attention(dtype=dtype, selector=selector, hides=True).named(f"{name}-{selector}")
    for dtype, name in DTYPE_NAMES.items():
        yield Attention(dtype=dtype, magnitude=100).named(f"{name}-huge-logits")
        yield Attention(dtype=dtype, sinks="extreme").named(f"{name}-extreme-sinks")
        yield Attention(5, 64, 512, dtype, 128, chosen=512).named(f"{name}-flash")
    for heads, size in ((1, 1), (3, 7), (8, 100), (17, 33), (33, 16), (64, 24), (130, 40)):
        yield Attention(40, heads, size, FP32).named(f"heads-{heads}-size-{size}")
    for heads, size in ((7, 100), (17, 33), (130, 42)):
        yield Attention(12, heads, size).named(f"bf16-heads-{heads}-size-{size}")
    for layout in ("sliced", "unaligned", "transposed", "far"):
        yield Attention(layout=layout).named(f"rows-{layout}")
    yield Attention(1, 64, 128).named("decode")
    yield Attention(0).named("no-queries")
    yield Attention(window=0).named("no-window")
    yield Attention(entries=0).named("no-entries")
    yield Attention(entries=0, selector="range").named("no-entries-range")
    yield Attention(chosen=0).named("no-indices")
    yield Attention(entries=5).named("repeated-indices")
    yield Attention(scale=0.4).named("scale")
    yield Attention(128, 64, 512, BF16, 128, entries=4096, chosen=512).named(
        "large/flash", large=True
    )
    yield Attention(32, 128, 512, FP16, 128, entries=4096, chosen=1024).named(
        "large/pro", large=True
    )
    yield Attention(8, 16, 512, FP32, 128, "range", 8192).named("large/million-tokens", large=True)
