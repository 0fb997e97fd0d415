"""Accuracy cases for fused_transpose_split_quant, which must match bit for bit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..runtime.gating import case
from ..runtime.gating.case import BF16, FP32, Case, Trial, placed
from . import fused_transpose_split_quant, reference

_BLOCK = 128
_FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_BF16_INFINITY = 0x7F80


def _from_bits(bits: Tensor) -> Tensor:
    return bits.to(torch.int16).view(BF16)


def _every_maximum() -> Tensor:
    """A column for each finite bf16 magnitude, over values at many distances below it."""
    largest = torch.arange(_BF16_INFINITY)
    below = torch.randint(0, 20 << 7, (_BLOCK, _BF16_INFINITY))
    below[torch.randint(_BLOCK, (_BF16_INFINITY,)), largest] = 0
    return _from_bits((largest - below).clamp(min=0) | torch.randint(2, below.shape) << 15)


def _every_value() -> Tensor:
    """Each bf16 value up to 448 in a column whose multiplier is 1, which holds every tie."""
    magnitudes = torch.arange(int(torch.tensor(448.0, dtype=BF16).view(torch.int16)) + 1)
    values = _from_bits(torch.cat([magnitudes, magnitudes | 1 << 15]))
    values = torch.nn.functional.pad(values, (0, -len(values) % (_BLOCK - 1))).view(_BLOCK - 1, -1)
    return torch.cat([values, torch.full_like(values[:1], 448.0)])


def _scales(kind: str, dtype: torch.dtype, shape: tuple[int, int]) -> Tensor:
    """Each block's are close together, so that few values vanish beside its largest."""
    rows, groups = shape
    if kind == "any-bits":
        exponents = torch.randint(256, shape)
    elif kind == "every-exponent":
        exponents = (torch.arange(groups) - torch.randint(2, shape)).clamp(min=0)
    else:
        exponents = torch.randint(118, 121, shape)
    if kind == "special":
        exponents[5::40, 0], exponents[rows // 2, -1] = 0, 255
    if dtype == E8M0:
        return exponents.to(torch.uint8).view(E8M0)
    fractions = torch.randint(2**23, shape)
    # Short fractions give products that are ties in bf16. Without one, a scale may be 0 or inf.
    fractions &= -1 << torch.randint(12, 24, shape) * torch.randint(2, shape)
    signs = torch.randint(1 if kind == "normal" else 2, shape)
    return (signs << 31 | exponents << 23 | fractions).int().view(FP32)


def _codes(kind: str, shape: tuple[int, int]) -> Tensor:
    codes = torch.randint(256, shape, dtype=torch.uint8)
    if kind != "any-bits":
        codes[codes & 0x7F == 0x7F] = 0
        # In these columns subnormals are the largest, or only a few rows are not zero.
        codes[:, 1::4] &= 0x87
        codes[:, 2::4] *= torch.randint(64, codes[:, 2::4].shape) == 0
    if kind == "special":
        codes[0, 0], codes[70, 47], codes[-1, -1] = 0x7F, 0xFF, 0x7F
    return codes.view(_FP8)


@dataclass(frozen=True)
class Quant:
    counts: tuple[int, ...] = (128, 0, 256)
    columns: int = 200
    values: str = "normal"
    pow_2_scales: bool = False
    layout: str = "dense"
    into: bool = False
    #: The dtype of input_scales, which make x FP8.
    scales: torch.dtype | None = None
    pad: bool = False
    #: Of NaN, after the last expert's.
    unused_rows: int = 0

    def named(self, name: str, *, large: bool = False) -> Case:
        rows = sum(count + -count % _BLOCK for count in self.counts)
        cost = rows * self.columns
        return Case(f"quant/{name}", "fused_transpose_split_quant", cost, self.build, large)

    def draw(self) -> Tensor:
        shape = (sum(self.counts), self.columns)
        if self.values == "every-maximum":
            return _every_maximum()
        if self.values == "every-value":
            return _every_value()
        if self.values == "any-bits":
            return _from_bits(torch.randint(2**16, shape))
        if self.values == "subnormal":
            return _from_bits(torch.randint(300, shape) // torch.randint(1, 300, shape[1:]))
        x = torch.empty(shape, dtype=BF16).normal_()
        if self.values == "special":
            x[:, 0], x[:, 1], x[:, 2], x[:, 3] = 0.0, -0.0, torch.nan, torch.inf
            x[5, 4], x[70, 5], x[127, 6], x[0, 7] = torch.inf, -torch.inf, torch.nan, torch.nan
            x[9, 8], x[10, 8], x[:, 9], x[3, 9] = torch.nan, torch.inf, 0.0, torch.nan
            # Signalling NaNs of each sign, in the first, a middle and the last row of a block.
            for row, column, bits in ((0, 10, 0x7F81), (64, 11, 0xFF81), (127, 12, 0x7FBF)):
                x[row, column] = _from_bits(torch.tensor(bits))
        return x

    def draw_inputs(self) -> dict[str, Tensor]:
        rows = sum(self.counts)
        if self.scales is None:
            inputs = {"x": self.draw()}
        else:
            inputs = {
                "x": _codes(self.values, (rows, self.columns)),
                "input_scales": _scales(
                    self.values, self.scales, (rows, -(-self.columns // _BLOCK))
                ),
            }
        if not self.unused_rows:
            return inputs
        return {
            name: torch.cat([t, t.new_full((self.unused_rows, t.shape[1]), torch.nan)])
            for name, t in inputs.items()
        }

    def build(self) -> Trial:
        inputs: dict[str, Any] = self.draw_inputs()
        options: dict[str, Any] = {
            "tokens_per_expert": list(self.counts),
            "pow_2_scales": self.pow_2_scales,
            "pad": self.pad,
        }
        expected = reference.fused_transpose_split_quant(**options | inputs)

        def trial(device: torch.device) -> float:
            out = None
            if self.into:
                outs, scales = (
                    [t.new_empty(t.shape, device=device) for t in ts] for ts in expected
                )
                out = outs, scales
            copies: dict[str, Any] = {n: placed(t, device, self.layout) for n, t in inputs.items()}
            results = fused_transpose_split_quant(**options | copies, out=out)
            for name, actuals, exacts in zip(
                ("outs", "scales"), out or results, expected, strict=True
            ):
                for expert, (actual, exact) in enumerate(zip(actuals, exacts, strict=True)):
                    case.require_like(f"{name}[{expert}]", actual, exact.shape, exact.dtype)
                    case.require_same(f"{name}[{expert}]", actual, exact)
            return 0.0

        return trial


def _input_cases() -> Iterator[Case]:
    """A router's own counts, and FP8 input."""
    routed = Quant((1, 0, 130, 127, 64), 72, pad=True, unused_rows=5)
    yield routed.named("pad")
    yield replace(routed, values="special", counts=(131, 6), pow_2_scales=True).named("pad-special")
    yield replace(routed, columns=33, into=True, unused_rows=0).named("pad-into")
    yield replace(routed, counts=(0, 0)).named("pad-no-tokens")
    yield replace(routed, counts=tuple(range(10)), columns=40).named("pad-few-tokens")
    yield replace(routed, counts=(3, 141), columns=264, layout="sliced").named("pad-sliced")

    for name, dtype in (("fp8", FP32), ("e8m0", E8M0)):
        for values in ("normal", "special", "any-bits"):
            yield Quant((128, 0, 128), 168, values, scales=dtype).named(f"{name}-{values}")
        every = Quant((7,), 256 * _BLOCK, "every-exponent", scales=dtype, pad=True)
        yield every.named(f"large/{name}-every-exponent", large=True)
        both = replace(routed, counts=(3, 0, 141), columns=144, scales=dtype, pow_2_scales=True)
        yield replace(both, into=True).named(f"{name}-pad-into")
        for layout in ("sliced", "unaligned", "transposed", "far"):
            yield replace(both, layout=layout).named(f"{name}-pad-{layout}")
    for columns in (0, 1, 31, 129, 648):
        yield Quant((128,), columns, scales=FP32).named(f"fp8-columns-{columns}")
    large = Quant((1000, 1, 0, 1601, 333, 896), 7168, pad=True, unused_rows=100)
    yield large.named("large/pad", large=True)
    yield replace(large, scales=FP32).named("large/fp8-pad", large=True)


def cases() -> Iterator[Case]:
    hard = [Quant(values=values) for values in ("normal", "special", "any-bits", "subnormal")]
    hard += [Quant((128,), _BF16_INFINITY, "every-maximum"), Quant((128,), 274, "every-value")]
    for spec in hard:
        yield spec.named(spec.values)
        yield replace(spec, pow_2_scales=True).named(f"{spec.values}-pow2")
    for columns in (0, 1, 7, 31, 64, 127, 128, 129, 1024):
        yield Quant(columns=columns).named(f"columns-{columns}")
    for layout in ("sliced", "unaligned", "transposed", "far"):
        yield Quant(columns=256, layout=layout).named(f"x-{layout}")
    yield Quant(()).named("no-experts")
    yield Quant((0, 0)).named("no-tokens")
    yield Quant((0, 384, 0, 128, 0), into=True).named("into")
    yield Quant((128, 0, 0) * 400, 8).named("many-experts")
    yield from _input_cases()
    yield Quant((1024, 256, 1536, 384, 896), 7168).named("large/deepseek", large=True)
    yield Quant((128, 256, 0, 128) * 64, 2048, into=True).named("large/256-experts", large=True)
    yield Quant((128,), 300_001, pow_2_scales=True).named("large/wide", large=True)
