"""Accuracy cases for the fused RMSNorms and MLP gates, whose outputs are each rounded once."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ..runtime.gating import case
from ..runtime.gating.backward_trial import gradient_case, gradient_trial
from ..runtime.gating.case import BF16, DTYPE_NAMES, FP32, Case, Trial, placed
from . import gated_norm, reference

#: The error of the exponential's polynomial.
_POLYNOMIAL = 4e-6


def _share_of_tolerance(actual: Tensor, exact: Tensor) -> float:
    number, actual = torch.finfo(actual.dtype), actual.cpu().double()
    rtol, atol = number.eps / 2 + _POLYNOMIAL, number.smallest_normal * number.eps + 1e-30
    same = (actual == exact) | (actual.isnan() & exact.isnan())
    return case.worst(((actual - exact).abs() / (rtol * exact.abs() + atol)).masked_fill(same, 0))


@dataclass(frozen=True)
class Norm:
    shape: tuple[int, ...] = (4, 3, 40)
    dtype: torch.dtype = BF16
    normalises: bool = True
    gates: bool = True
    weight_dtype: torch.dtype | None = None
    eps: float = 1e-6
    weight_offset: float = 1.0
    values: str = "normal"
    layout: str = "dense"
    sigmoid: bool = False

    def named(self, name: str, *, large: bool = False) -> Case:
        cost = torch.Size(self.shape).numel()
        width = self.shape[-1] * self.normalises
        call = {"dtype": self.dtype, "normalised_width": width, "sigmoid": self.sigmoid}
        return Case(f"norm/{name}", "gated_norm", cost, self.build, large, call)

    def draw(self) -> tuple[Tensor, Tensor, Tensor]:
        x, gate = (3 * torch.randn(2, *self.shape)).to(self.dtype)
        weight = (3 * torch.randn(self.shape[-1])).to(self.weight_dtype or self.dtype)
        if self.values == "extreme":
            x[0], x[1, 3], x[2, -1], x[4] = 0, torch.nan, torch.inf, 60000
            gate[3, :5] = torch.tensor([-1000, 200, torch.inf, -torch.inf, torch.nan])
        elif self.values == "faint":
            x /= 3000
        return x, weight, gate

    def _placed(self, x: Tensor, weight: Tensor, gate: Tensor, on: torch.device) -> list[Tensor]:
        if self.layout == "broadcast":
            first_row = gate.flatten(0, -2)[0].to(on)
            return [x.to(on), weight[:1].to(on).expand_as(weight), first_row.expand_as(gate)]
        if self.layout == "every-other":
            return [t.to(on).repeat_interleave(2, -1)[..., ::2] for t in (x, weight, gate)]
        return [placed(x, on, self.layout), weight.to(on), placed(gate, on, self.layout)]

    def _arguments(self, tensors: list[Tensor]) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, weight, gate = tensors
        return x, weight if self.normalises else None, gate if self.gates else None

    def build(self) -> Trial:
        drawn = self.draw()
        wide = [t.double() for t in self._placed(*drawn, torch.device("cpu"))]
        options = self.eps, self.weight_offset, self.sigmoid
        exact = reference.gated_norm(*self._arguments(wide), *options)

        def trial(device: torch.device) -> float:
            arguments = self._arguments(self._placed(*drawn, device))
            out = gated_norm(*arguments, *options)
            case.require_like("out", out, self.shape, self.dtype)
            return _share_of_tolerance(out, exact)

        return trial


def _gradients(norm: Norm) -> Trial:
    x, weight, gate = norm.draw()
    arguments = {
        "x": x,
        "weight": weight if norm.normalises else None,
        "gate": gate if norm.gates else None,
        "eps": norm.eps,
        "weight_offset": norm.weight_offset,
        "sigmoid": norm.sigmoid,
    }
    layouts = {"x": lambda t, device: placed(t, device, norm.layout)}
    return gradient_trial(
        gated_norm, reference.gated_norm, arguments, [torch.randn_like(x)], layouts
    )


def _gradient_cases() -> Iterator[Case]:
    norms = {layout: Norm(layout=layout) for layout in ("sliced", "unaligned")}
    norms["faint"] = Norm(dtype=FP32, values="faint")
    norms["sigmoid"] = Norm(dtype=FP32, sigmoid=True)
    norms["sigmoid-alone"] = Norm(normalises=False, layout="sliced", sigmoid=True)
    for (dtype, name), shape in product(DTYPE_NAMES.items(), ((2, 3, 33), (701, 128), (9, 5120))):
        size = f"{name}-{'x'.join(map(str, shape))}"
        norms[f"gated-{size}"] = Norm(shape, dtype, weight_offset=0.0)
        norms[f"rms-{size}"] = Norm(shape, dtype, gates=False, weight_dtype=FP32, eps=2.0)
        norms[f"mlp-{size}"] = Norm(shape, dtype, normalises=False)
    for name, norm in norms.items():
        yield gradient_case(norm.named(name), partial(_gradients, norm))


def cases() -> Iterator[Case]:
    for dtype, name in DTYPE_NAMES.items():
        for shape in ((1,), (3, 31), (2, 3, 33), (701, 128), (5, 5120)):
            size = f"{name}-{'x'.join(map(str, shape))}"
            yield Norm(shape, dtype, weight_offset=0.0).named(f"gated-{size}")
            plain = Norm(shape, dtype, gates=False, weight_dtype=torch.float32, eps=2.0)
            yield plain.named(f"rms-{size}")
            yield Norm(shape, dtype, normalises=False).named(f"mlp-{size}")
        for layout in ("sliced", "unaligned", "every-other", "broadcast"):
            yield Norm(dtype=dtype, layout=layout).named(f"{name}-{layout}")
        yield Norm((6, 40), dtype, values="extreme").named(f"{name}-extreme")
        yield Norm((6, 40), dtype, values="extreme", sigmoid=True).named(f"{name}-sigmoid")
        # Mean squares of about eps, where any other eps shows.
        yield Norm(dtype=dtype, values="faint").named(f"{name}-faint")
    yield Norm((6, 40), layout="far").named("x-far")
    yield Norm((2048, 24, 128), weight_offset=0.0).named("large/27B-tp2-gated", large=True)
    yield Norm((2048, 5120), gates=False).named("large/27B", large=True)
    yield Norm((512, 17408), normalises=False).named("large/27B-mlp", large=True)
    yield from _gradient_cases()
