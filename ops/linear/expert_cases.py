"""Accuracy cases for the experts, which must give the very bits of their layers called in turn."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch

from ..runtime.gating.case import BF16, DTYPE_NAMES, FP32, Case, Trial, require_same
from ..runtime.gating.summed import error
from . import gated_linear, keeping_experts, linear, listed_experts, reference, routed_experts
from .cases import ROUTES
from .native import EXPERTS
from .samples import moved, random_weight

_LIMIT = 2.5


@dataclass(frozen=True)
class Experts:
    format: str
    dtype: torch.dtype
    tokens: int = 90
    hidden: int = 134
    width: int = 70
    experts: int = 9
    chosen: int = 3

    def named(self, name: str, *, large: bool = False) -> Case:
        name = f"experts/{self.format}-on-{DTYPE_NAMES[self.dtype]}/{name}"
        cost = self.tokens * self.chosen * self.hidden * self.width // 4
        call = {"dtype": self.dtype, "format": self.format}
        return Case(name, "routed_experts", cost, self.build, large, call)

    def build(self) -> Trial:
        x, shares = torch.randn(self.tokens, self.hidden), torch.rand(self.tokens, self.chosen)
        x, shares = x.to(self.dtype), shares.to(self.dtype)
        # Some experts get many tokens and some few. A choice may repeat, or be no expert.
        choices = (torch.rand(shares.shape) ** 4 * (self.experts + 1)).long()
        choices[1::7, -1:] = -1
        shapes = (self.width, self.hidden), (self.width, self.hidden), (self.hidden, self.width)
        stacks = [random_weight(self.format, self.experts, *shape) for shape in shapes]

        def trial(device: torch.device) -> float:
            weights, scales = zip(*(moved(device, *stack) for stack in stacks), strict=True)
            layers = [
                (weight[n].clone(), None if scale is None else scale[n].clone())
                for n in range(self.experts)
                for weight, scale in zip(weights, scales, strict=True)
            ]
            expected, inputs = torch.zeros(x.shape), []
            for n in range(self.experts):
                tokens, places = torch.where(choices == n)
                rows, (gate, up, down) = x[tokens].to(device), layers[3 * n : 3 * n + 3]
                if scales[0] is None:
                    inputs.append(torch.cat([linear(rows, *each) for each in (gate, up)], 1))
                output = linear(gated_linear(rows, *gate, *up, _LIMIT), *down).cpu()
                expected.index_add_(0, tokens, output.float() * shares[tokens, places, None])
            rows, chosen, parts = moved(device, x, choices, shares)
            routed = rows, chosen, parts, weights[0], weights[1], weights[2]
            stacked = routed_experts(*routed, scales[0], scales[1], scales[2], _LIMIT)
            require_same("stacked", stacked, expected)
            if not EXPERTS.refusal(EXPERTS.backend(device).name, addresses=layers):
                each_weight, each_scale = zip(*layers, strict=True)
                listed = listed_experts(rows, chosen.int(), parts, each_weight, each_scale, _LIMIT)
                require_same("listed", listed, expected)
            if scales[0] is None:
                total, kept = keeping_experts(*routed, _LIMIT)
                require_same("total", total, expected)
                require_same("kept", kept[: sum(map(len, inputs))], torch.cat(inputs))
            return 0

        return trial


@dataclass(frozen=True)
class Grouped(Experts):
    """Against the reference. On a GPU the layers share the experts' kernel, but not their tile."""

    def build(self) -> Trial:
        x, shares = torch.randn(self.tokens, self.hidden), torch.rand(self.tokens, self.chosen)
        # A slice, as of a router's scores, with some numbers that are no expert's.
        choices = (torch.rand(self.tokens, self.chosen + 1) ** 2 * (self.experts + 2) - 1).floor()
        choices[0, 1] = 0
        x, choices = x.to(self.dtype), choices.int()
        shapes = (self.width, self.hidden), (self.width, self.hidden), (self.hidden, self.width)
        stacks = (random_weight(self.format, self.experts, *shape) for shape in shapes)
        weights, scales = zip(*stacks, strict=True)
        exact = reference.routed_experts(x.double(), choices[:, 1:], shares, *weights, *scales)
        # Gate, up, their product and each result are rounded to x's dtype on the way.
        slack = 8 * max(torch.finfo(self.dtype).eps, 2**-18) * exact.square().mean(1, True).sqrt()

        def trial(device: torch.device) -> float:
            rows, chosen, *others = moved(device, x, choices, shares, *weights, *scales)
            return error("out", routed_experts(rows, chosen[:, 1:], *others), exact, slack, FP32)

        return trial


def cases() -> Iterator[Case]:
    for route in ROUTES:
        yield Experts(*route).named("prefill")
        yield Experts(*route, tokens=1).named("decode")
    usual = Experts("bf16", BF16)
    for base, size in product(
        (usual, Experts("fp4", BF16)), ("tokens", "hidden", "width", "chosen")
    ):
        yield replace(base, **{size: 0}).named(f"no-{size}")  # type: ignore[arg-type]
    yield replace(usual, tokens=300, hidden=4100, width=8).named("several-rounds")
    yield replace(usual, tokens=20, hidden=64, width=416).named("wide")
    yield Experts("bf16", BF16, 1024, 2048, 512, 32, 8).named("large/35B", large=True)
