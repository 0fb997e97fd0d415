"""Accuracy cases for the tiles and paths that only the Triton kernels have."""

from dataclasses import replace
from functools import partial

from prefillkit.ops.hyper_connection.cases import Hyper
from prefillkit.ops.index_topk.cases import Topk
from prefillkit.ops.linear.cases import Linear
from prefillkit.ops.linear.expert_cases import Grouped
from prefillkit.ops.runtime.gating.case import BF16, FP32

from ..cases import Case


def _products(format: str) -> list[Case]:
    """Each tile that `tile_for` gives on a chip of 108 to 148 multiprocessors, with ragged ends."""
    wide = Linear(format, BF16, 900, 288, 1201)
    sliced = Linear(format, BF16, 11, 4640, 48)
    gated = replace(wide, outputs=1200)
    experts = Grouped(format, BF16, 500, 288, 288, 26, 6)
    layers = {
        "128-tokens": wide,
        "128-tokens-fp32-scales": replace(wide, scales=FP32),
        "64-tokens": replace(wide, tokens=250),
        "32-tokens": replace(wide, tokens=30, outputs=4801),
        "32-tokens-fp32": replace(wide, tokens=120, dtype=FP32),
        "sliced": sliced,
        "sliced-fp32": replace(sliced, dtype=FP32),
    }
    return [
        *(spec.named(f"triton/{name}") for name, spec in layers.items()),
        gated.named("triton/128-tokens-gated", partial(gated.gated, 1.3)),
        sliced.named("triton/sliced-gated", partial(sliced.gated, 1.3)),
        sliced.named("triton/unaligned-gated", partial(replace(sliced, layout="gaps").gated, 9.0)),
        experts.named("triton/128-tokens"),
        replace(experts, tokens=100).named("triton/32-tokens"),
        replace(experts, tokens=2, hidden=1056, width=32).named("triton/unsorted"),
    ]


def triton_cases() -> list[Case]:
    choices = {
        "many-queries": Topk(150, 64, 128, 600, 100),
        "thinned": Topk(140, 2, 16, 2500, 40),
        "thinned-ties": Topk(2, 1, 2, 14000, 600, values="integers"),
        "k-over-a-chunk": Topk(2, 2, 16, 9000, 4500),
    }
    return [
        *_products("fp4"),
        *_products("fp8"),
        *(spec.named(f"triton/{name}") for name, spec in choices.items()),
        *Hyper((139, 4, 1104)).named("triton/many-tokens"),
        *Hyper((70, 8, 40), FP32, iterations=3).named("triton/many-tokens-8-streams"),
    ]
