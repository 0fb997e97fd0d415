"""The registered quantisation operators, and their call into the C ABI."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..runtime.library.limits import Takes
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register
from .reference import BLOCK

ENTRY = EntryPoint("pk_transpose_quant", __file__, "fused_transpose_split_quant", cuda=Takes())


def padded(counts: Sequence[int]) -> list[int]:
    return [(count + BLOCK - 1) // BLOCK * BLOCK for count in counts]


def check_counts(counts: Sequence[int], rows: int, pad: bool) -> None:
    for expert, count in enumerate(counts):
        if count < 0:
            raise ValueError(f"tokens_per_expert[{expert}] is {count}, expected 0 or more")
        if not pad and count % BLOCK:
            raise ValueError(
                f"tokens_per_expert[{expert}] is {count}, expected 0, 128, 256 and so on, "
                "or pad=True"
            )
    if sum(counts) > rows if pad else sum(counts) != rows:
        bound = "at most " if pad else ""
        raise ValueError(
            f"tokens_per_expert sums to {sum(counts)}, expected {bound}x's {rows} rows"
        )


def _call(
    x: Tensor,
    tokens_per_expert: list[int],
    pow_2_scales: bool,
    outs: list[int],
    scales: list[int],
    input_scales: Tensor | None,
    pad: bool,
) -> None:
    if pad:
        # Or else a copy of x would read the rows past the last expert.
        x = x[: sum(tokens_per_expert)]
        input_scales = None if input_scales is None else input_scales[: len(x)]
    ENTRY(x.device, rows=["x"], experts=len(tokens_per_expert), **locals())


def _allocate(x: Tensor, tokens_per_expert: list[int], pad: bool) -> tuple[Tensor, Tensor]:
    rows, columns = sum(padded(tokens_per_expert)) if pad else x.shape[0], x.shape[1]
    return (
        x.new_empty(rows * columns, dtype=torch.uint8),
        x.new_empty((rows // BLOCK, columns), dtype=torch.float32),
    )


def _quantise(
    x: Tensor,
    tokens_per_expert: list[int],
    pow_2_scales: bool,
    input_scales: Tensor | None,
    pad: bool,
) -> tuple[Tensor, Tensor]:
    check_counts(tokens_per_expert, x.shape[0], pad)
    out, scales = _allocate(x, tokens_per_expert, pad)
    widths, columns = padded(tokens_per_expert) if pad else tokens_per_expert, x.shape[1]
    starts = [row * columns for row in accumulate(widths, initial=0)][:-1]
    out_base, scale_base, scale_size = out.data_ptr(), scales.data_ptr(), scales.element_size()
    _call(
        x,
        tokens_per_expert,
        pow_2_scales,
        [out_base + start for start in starts],
        [scale_base + start // BLOCK * scale_size for start in starts],
        input_scales,
        pad,
    )
    return out, scales


def _quantise_into(
    x: Tensor,
    tokens_per_expert: list[int],
    pow_2_scales: bool,
    outs: list[Tensor],
    scales: list[Tensor],
    input_scales: Tensor | None,
    pad: bool,
) -> None:
    out_addresses, scale_addresses = ([t.data_ptr() for t in ts] for ts in (outs, scales))
    _call(x, tokens_per_expert, pow_2_scales, out_addresses, scale_addresses, input_scales, pad)


quantise = register("_transpose_quant", _quantise, _allocate)
quantise_into = register(
    "_transpose_quant_into", _quantise_into, lambda: None, writes=["outs", "scales"]
)
