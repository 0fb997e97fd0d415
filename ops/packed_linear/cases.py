"""Accuracy cases for the Linear on FP4 and FP8 weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..runtime.gating.case import BF16, DTYPE_NAMES, FP32, Case, Trial, placed
from ..runtime.gating.summed import SUM, error
from . import packed_linear, reference

_FP8 = torch.float8_e4m3fn


def _with_gaps(rows: Tensor) -> Tensor:
    """As a slice of a wider matrix, whose other bytes are NaN in every format that has one."""
    wider = torch.full((len(rows), (rows.shape[1] + 3) * rows.itemsize), 255, dtype=torch.uint8)
    return wider.view(rows.dtype)[:, 1:-2].copy_(rows)


@dataclass(frozen=True)
class Packed:
    bits: int
    tokens: int = 20
    inputs: int = 198
    outputs: int = 135
    dtype: torch.dtype = BF16
    scales: torch.dtype = torch.float8_e8m0fnu
    layout: str = "dense"

    def named(self, name: str, *, large: bool = False) -> Case:
        name, cost = f"packed/fp{self.bits}-{name}", self.inputs * self.outputs
        return Case(name, "packed_linear", cost, self.build, large)

    def build(self) -> Trial:
        x = torch.randn(self.tokens, self.inputs).to(self.dtype)
        weight = torch.randint(-128, 128, (self.outputs, self.inputs * self.bits // 8)).char()
        rows, columns = (1, 32) if self.bits == 4 else (128, 128)
        if self.bits == 8:
            weight = weight.masked_fill(weight & 127 == 127, 0).view(_FP8)
        scale = torch.rand(-(-self.outputs // rows), -(-self.inputs // columns)) * 6 - 10
        scale = scale.exp2().to(self.scales)
        if self.layout != "dense":
            weight, scale = _with_gaps(weight), _with_gaps(scale)
        return _trial(x, weight, scale, self.layout)


def _trial(x: Tensor, weight: Tensor, scale: Tensor, layout: str = "dense") -> Trial:
    wide, matrix = x.double(), reference.unpack(weight, scale, torch.float64)
    exact, terms = wide @ matrix.T, wide.abs() @ matrix.abs().T

    def trial(device: torch.device) -> float:
        out = packed_linear(placed(x, device, layout), weight.to(device), scale.to(device))
        return error("out", out, exact, SUM * terms, x.dtype)

    return trial


def _every_byte(of: str, tokens: int) -> Trial:
    """A row for each, so that no other term hides it, and a NaN stays in its own output."""
    every, x = torch.arange(256).byte()[:, None], torch.rand(tokens, 2) / 8
    if of == "e8m0":
        return _trial(x, torch.full_like(every, 0x02), every)
    if of == "e2m1":
        return _trial(x, every, torch.ones(256, 1))
    return _trial(x[:, :1], every.view(_FP8), torch.ones(2, 1))


def cases() -> Iterator[Case]:
    for usual in (Packed(4), Packed(8)):
        # Few tokens and many take different paths, and the border depends on the level.
        for tokens in (1, 2, 3, 7, 20):
            yield replace(usual, tokens=tokens, dtype=FP32).named(f"{tokens}-tokens")
        for tokens in (1, 140):
            base = replace(usual, tokens=tokens)
            for dtype, name in DTYPE_NAMES.items():
                blocks = replace(base, inputs=1186, outputs=530, dtype=dtype)
                yield blocks.named(f"{name}-{tokens}x1186x530")
            yield replace(base, scales=FP32).named(f"fp32-scales-{tokens}")
            yield replace(base, inputs=0).named(f"no-inputs-{tokens}")
            yield replace(base, inputs=2, outputs=1).named(f"smallest-{tokens}")
            large = replace(base, inputs=4096, outputs=2048)
            yield large.named(f"large/flash-expert-{tokens}", large=True)
        yield replace(usual, tokens=0).named("no-tokens")
        for layout, tokens in (("unaligned", 2), ("sliced", 20), ("transposed", 2), ("far", 20)):
            yield replace(usual, tokens=tokens, layout=layout).named(f"rows-{layout}")
    for of in ("e2m1", "e4m3", "e8m0"):
        for tokens in (1, 9):
            build = partial(_every_byte, of, tokens)
            yield Case(f"packed/every-{of}-{tokens}", "packed_linear", 512, build, False)
