"""The registered quantisation operators, and their call into the C ABI."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..runtime.entry_point import EntryPoint
from ..runtime.registration import register
from ..runtime.selection import backend_for
from .reference import BLOCK

ENTRY = EntryPoint("pk_transpose_quant", __file__)


def check_counts(counts: Sequence[int], rows: int) -> None:
    for expert, count in enumerate(counts):
        if count < 0 or count % BLOCK:
            raise ValueError(
                f"tokens_per_expert[{expert}] is {count}, expected 0, 128, 256 and so on"
            )
    if sum(counts) != rows:
        raise ValueError(f"tokens_per_expert sums to {sum(counts)}, expected x's {rows} rows")


def _call(
    x: Tensor, tokens_per_expert: list[int], pow_2_scales: bool, outs: list[int], scales: list[int]
) -> None:
    backend = backend_for(x.device)
    ENTRY(
        backend,
        x.device,
        x=backend.readable(x),
        experts=len(tokens_per_expert),
        tokens_per_expert=tokens_per_expert,
        pow_2_scales=pow_2_scales,
        outs=outs,
        scales=scales,
    )


def _allocate(x: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = x.shape
    return (
        x.new_empty(rows * columns, dtype=torch.uint8),
        x.new_empty((rows // BLOCK, columns), dtype=torch.float32),
    )


def _quantise(x: Tensor, tokens_per_expert: list[int], pow_2_scales: bool) -> tuple[Tensor, Tensor]:
    check_counts(tokens_per_expert, x.shape[0])
    out, scales = _allocate(x)
    starts = [row * x.shape[1] for row in accumulate(tokens_per_expert, initial=0)][:-1]
    out_base, scale_base, scale_size = out.data_ptr(), scales.data_ptr(), scales.element_size()
    _call(
        x,
        tokens_per_expert,
        pow_2_scales,
        [out_base + start for start in starts],
        [scale_base + start // BLOCK * scale_size for start in starts],
    )
    return out, scales


def _quantise_into(
    x: Tensor,
    tokens_per_expert: list[int],
    pow_2_scales: bool,
    outs: list[Tensor],
    scales: list[Tensor],
) -> None:
    addresses = ([t.data_ptr() for t in targets] for targets in (outs, scales))
    _call(x, tokens_per_expert, pow_2_scales, *addresses)


quantise = register("_transpose_quant", _quantise, _allocate)
quantise_into = register(
    "_transpose_quant_into", _quantise_into, lambda: None, writes=["outs", "scales"]
)
