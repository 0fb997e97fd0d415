"""Linear layers and routed experts on weights read in place. Private to the models.

A weight of N outputs and K inputs, and its scale, are one of these:

- [N, K] floats, and None.
- [N, K rounded up to 64] int8 and [N] float32, as `round_rows` makes them. x is rounded likewise.
- [N, K] float8_e4m3fn, with a scale for each block of 128 x 128.
- [N, K / 2] int8 or uint8 of E2M1, the low nibble first, with a scale for each 32 of a row.

The scales of the last two are float32, or E8M0 as uint8 or float8_e8m0fnu. Sums are in fp32, or for
int8 exact, and are rounded once to x's dtype. Each fused function gives the very bits of `linear`
and `gated_norm` called in turn. None has gradients.

NVIDIA GPUs take only FP8 and FP4, and only stacked experts. There the order of a sum follows the
tile, so the last bits depend on the number of tokens and on whether calls are fused.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from ..runtime.pytorch.replay import replayed
from . import native
from . import reference as reference
from .on_torch import torch_multiplies_int8 as torch_multiplies_int8

#: `linears` takes this many.
MOST_JOINED = 4


@replayed
def linear(
    x: Tensor, weight: Tensor, scale: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """[..., K] x times the weight's transpose, plus bias."""
    return native.linear(x, weight, scale, bias)


def linears(
    x: Tensor,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor | None],
    biases: Sequence[Tensor | None],
) -> list[Tensor]:
    """`linear` for each of a few weights of one format, which prepares x only once."""
    if not 0 < len(weights) == len(scales) == len(biases) <= MOST_JOINED:
        raise ValueError(f"expected 1 to {MOST_JOINED} weights, with as many scales and biases")
    return native.linears(x, list(weights), list(scales), list(biases))


@replayed
def gated_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    weight1: Tensor,
    scale1: Tensor | None,
    limit: float = math.inf,
) -> Tensor:
    """silu(gate) * up, of the two layers. The gate is held below `limit`, and up within it."""
    return native.gated_linear(x, weight, scale, weight1, scale1, limit)


@replayed
def routed_experts(
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    gate_scale: Tensor | None = None,
    up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    limit: float = math.inf,
) -> Tensor:
    """For [T, H] x, the fp32 sum of each token's [T, k] chosen MLPs, times their shares.

    Weights and scales have a first axis of experts. A number that is no expert's adds nothing.
    """
    return native.routed_experts(
        x, choices, shares, gate, up, down, gate_scale, up_scale, down_scale, limit
    )


def keeping_experts(
    x: Tensor, choices: Tensor, shares: Tensor, gate: Tensor, up: Tensor, down: Tensor, limit: float
) -> tuple[Tensor, Tensor]:
    """`routed_experts` on floats, and for a backward pass the [T * k, 2 I] inputs of its gates.

    Those are in the stable order of the experts. The rows for choices of none come last, unset.
    """
    return native.keeping_experts(x, choices, shares, gate, up, down, limit)


def listed_experts(
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor | None],
    limit: float = math.inf,
) -> Tensor:
    """`routed_experts` that are not stacked. The lists have the gate, up and down of each."""
    if not weights or len(weights) % 3 or len(scales) != len(weights):
        raise ValueError("expected three weights and three scales for each of one or more experts")
    return native.listed_experts(x, choices, shares, list(weights), list(scales), limit)


@replayed
def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """[..., K] rotated within each 64 channels, as int8 within 127 and a float32 scale a row."""
    return native.round_rows(x)
