"""Accuracy cases for the Linear layers, on each format of weight."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..runtime.gating.case import BF16, DTYPE_NAMES, FP16, FP32, Case, Trial, placed, require_same
from ..runtime.gating.summed import SUM, error
from . import gated_linear, linear, linears, reference, round_rows
from .samples import E8M0, moved, random_weight

#: Each format, with each dtype of x that has a kernel of its own.
ROUTES = (
    *((name, dtype) for dtype, name in DTYPE_NAMES.items()),
    *((format, dtype) for format in ("int8", "fp8", "fp4") for dtype in (BF16, FP32)),
)


def _with_gaps(rows: Any) -> Any:
    """As a slice of a wider matrix, whose other bytes are NaN in every format that has one."""
    if rows is None or rows.ndim < 2:
        return rows
    shape = len(rows), (rows.shape[1] + 3) * rows.itemsize
    wider = torch.full(shape, 255, dtype=torch.uint8, device=rows.device)
    return wider.view(rows.dtype)[:, 1:-2].copy_(rows)


def _laid_out(layer: Sequence[Any], device: torch.device, layout: str) -> list[Any]:
    return [each if layout == "dense" else _with_gaps(each) for each in moved(device, *layer)]


@dataclass(frozen=True)
class Linear:
    format: str
    dtype: torch.dtype
    tokens: int = 20
    inputs: int = 198
    outputs: int = 135
    scales: torch.dtype = E8M0
    layout: str = "dense"

    def named(self, name: str, build: Any = None, *, large: bool = False) -> Case:
        name = f"linear/{self.format}-on-{DTYPE_NAMES[self.dtype]}/{name}"
        cost = self.tokens * self.inputs * self.outputs // 32
        call = {"dtype": self.dtype, "format": self.format}
        return Case(name, "linear", cost, build or self.build, large, call)

    def draw(self, outputs: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
        weight, scale = random_weight(self.format, outputs, self.inputs, scales=self.scales)
        return weight, scale, torch.randn(outputs).to(self.dtype) if outputs % 2 else None

    def x(self) -> Tensor:
        return torch.randn(self.tokens, self.inputs).to(self.dtype)

    def build(self) -> Trial:
        return _trial(self.x(), *self.draw(self.outputs), layout=self.layout)

    def joined(self) -> Trial:
        x, layers = self.x(), [self.draw(n) for n in (self.outputs, 0, 16, 401)]

        def trial(device: torch.device) -> float:
            rows, there = x.to(device), [moved(device, *layer) for layer in layers]
            for out, layer in zip(linears(rows, *zip(*there, strict=True)), there, strict=True):
                require_same("out", out, linear(rows, *layer).cpu())
            return 0

        return trial

    def gated(self, limit: float) -> Trial:
        x, gate, up = self.x(), self.draw(self.outputs)[:2], self.draw(self.outputs)[:2]

        def trial(device: torch.device) -> float:
            rows = x.to(device)
            first, second = (_laid_out(layer, device, self.layout) for layer in (gate, up))
            exact = silu(linear(rows, *first).cpu().clamp(max=limit).double())
            exact *= linear(rows, *second).cpu().clamp(-limit, limit)
            slack = exact.abs() * 2 ** (-19 if self.dtype == FP32 else -17)
            out = gated_linear(rows, first[0], first[1], second[0], second[1], limit)
            return error("out", out, exact, slack, x.dtype)

        return trial


def _trial(
    x: Tensor, weight: Tensor, scale: Any, bias: Tensor | None = None, layout: str = "dense"
) -> Trial:
    if reference.is_int8(weight, scale):
        codes, factors = reference.round_rows(x)
        exact = codes.double() @ weight.double().T * factors[:, None] * scale
        # The sum itself has no error.
        terms = exact.abs()
    else:
        matrix = weight.double() if scale is None else reference.unpack(weight, scale, torch.double)
        exact, terms = x.double() @ matrix.T, x.double().abs() @ matrix.abs().T
    if bias is not None:
        exact, terms = exact + bias, terms + bias.abs()

    def trial(device: torch.device) -> float:
        out = linear(placed(x, device, layout), *_laid_out((weight, scale, bias), device, layout))
        return error("out", out, exact, SUM * terms, x.dtype)

    return trial


def _every_byte(of: str, tokens: int, dtype: torch.dtype) -> Trial:
    """A row for each, so that no other term hides it, and a NaN stays in its own output."""
    every, x = torch.arange(256).byte()[:, None], (torch.rand(tokens, 2) / 8).to(dtype)
    if of == "e8m0":
        # The BF16 dot products flush subnormal results.
        scales = every if dtype == FP32 else every.clamp(min=24)
        return _trial(x, torch.full_like(every, 0x02), scales)
    if of == "e2m1":
        return _trial(x, every, torch.full_like(every, 127))
    return _trial(x[:, :1], every.view(torch.float8_e4m3fn), torch.full_like(every[:2], 127))


def _extremes(tokens: int) -> Trial:
    """Every code of x and of the weight is 127 or -127, so a 16-bit sum would saturate."""
    signs = torch.randint(2, (tokens, 4160)) * 2.0 - 1
    signs[0] = 1
    weight = (torch.cat([signs, -signs]) * 127).to(torch.int8)
    return _trial(reference.rotate(signs), weight, torch.ones(2 * tokens))


def _rounding(rows: int, columns: int, dtype: torch.dtype, layout: str = "dense") -> Trial:
    x = (torch.randn(rows, columns) * torch.logspace(-4, 3, rows)[:, None]).to(dtype)
    x[1:2] = 0
    expected = reference.round_rows(x)

    def trial(device: torch.device) -> float:
        results = round_rows(placed(x, device, layout))
        for name, *pair in zip(("codes", "scales"), results, expected, strict=True):
            require_same(name, *pair)
        return 0

    return trial


def _layer_cases(usual: Linear) -> Iterator[Case]:
    # Few tokens and many take different paths, and the border depends on the level.
    for tokens in (0, 1, 2, 3, 7, 13, 64, 70):
        yield replace(usual, tokens=tokens).named(f"{tokens}-tokens")
    for tokens in (2, 200):
        base = replace(usual, tokens=tokens)
        yield replace(base, inputs=2210, outputs=37).named(f"deep-{tokens}")
        yield replace(base, inputs=66, outputs=810).named(f"wide-{tokens}")
        yield replace(base, inputs=256, layout="unaligned").named(f"whole-steps-{tokens}")
        yield replace(base, inputs=0).named(f"no-inputs-{tokens}")
        yield replace(base, inputs=2, outputs=1).named(f"smallest-{tokens}")
        yield base.named(f"joined-{tokens}", base.joined)
        wide = replace(base, outputs=230)
        yield wide.named(f"gated-{tokens}", partial(wide.gated, 1.3 if tokens > 2 else math.inf))
        if usual.format in ("fp8", "fp4"):
            yield replace(base, scales=FP32).named(f"fp32-scales-{tokens}")
    for layout, tokens in (("unaligned", 2), ("sliced", 20), ("transposed", 2), ("far", 20)):
        yield replace(usual, tokens=tokens, layout=layout).named(f"rows-{layout}")
    yield replace(usual, tokens=128, inputs=17408, outputs=1024).named("large/27B", large=True)


def cases() -> Iterator[Case]:
    for route in ROUTES:
        yield from _layer_cases(Linear(*route))
    for format, dtype in (
        ("int8", FP16),
        ("fp4", FP16),
        ("fp8", FP16),
        ("bf16", FP32),
        ("fp32", BF16),
    ):
        yield Linear(format, dtype).named("mixed")
    yield Linear("bf16", BF16, inputs=33).named("odd-inputs")
    yield Linear("bf16", BF16, 1000, 4500, 9).named("several-rounds")
    for tokens in (1, 9):
        build = partial(_extremes, tokens)
        yield Case(f"linear/extremes-{tokens}", "linear", 8320, build, call={"format": "int8"})
        for of, dtype in ((of, dtype) for of in ("e2m1", "e4m3", "e8m0") for dtype in (BF16, FP32)):
            name = f"linear/every-{of}-{tokens}-{DTYPE_NAMES[dtype]}"
            call: dict[str, object] = {"dtype": dtype, "format": "fp8" if of == "e4m3" else "fp4"}
            yield Case(name, "linear", 512, partial(_every_byte, of, tokens, dtype), call=call)
    for dtype, name in DTYPE_NAMES.items():
        for rows, columns, layout in ((70, 1030, "unaligned"), (3, 1, "dense"), (2, 0, "dense")):
            build = partial(_rounding, rows, columns, dtype, layout)
            yield Case(f"round/{name}-{rows}x{columns}", "round_rows", rows * columns, build)
