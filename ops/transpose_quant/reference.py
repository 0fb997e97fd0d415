"""fused_transpose_split_quant in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.pytorch.plain import as_list

BLOCK = 128
_E4M3_MAX = 448.0
_LARGEST_MULTIPLIER = float.fromhex("0x1.FEp127")
_EXPONENT_BITS = 0x7F800000


def fused_transpose_split_quant(
    x: Tensor,
    tokens_per_expert: Sequence[int] | Tensor,
    pow_2_scales: bool = False,
    *,
    out: tuple[Sequence[Tensor], Sequence[Tensor]] | None = None,
    input_scales: Tensor | None = None,
    pad: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """The definition of `prefillkit.ops.fused_transpose_split_quant`.

    Its result is defined bit for bit in float32, so it computes in that whatever x's dtype is.
    """
    counts = as_list(tokens_per_expert)
    if input_scales is not None:
        factors = input_scales.float().repeat_interleave(BLOCK, dim=1)[:, : x.shape[1]]
        x = (x.float() * factors).bfloat16()
    if pad:
        given = x[: sum(counts)].split_with_sizes(counts)
        parts = [torch.nn.functional.pad(part, (0, 0, 0, -len(part) % BLOCK)) for part in given]
        x, counts = torch.cat([x[:0], *parts]), [len(part) for part in parts]

    blocks = x.float().reshape(x.shape[0] // BLOCK, BLOCK, x.shape[1])
    largest = blocks.abs().nan_to_num(0.0, posinf=torch.inf).amax(1)
    # A number divided by a tensor would be computed through a reciprocal.
    multiplier = torch.full_like(largest, _E4M3_MAX) / largest
    multiplier = torch.where(multiplier.isinf(), _LARGEST_MULTIPLIER, multiplier)
    multiplier = torch.where(largest == 0, 1.0, multiplier)
    if pow_2_scales:
        multiplier = (multiplier.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    scaled = (blocks * multiplier[:, None]).clamp(-_E4M3_MAX, _E4M3_MAX)
    quantised = scaled.flatten(0, 1).to(torch.float8_e4m3fn)

    outs = [part.T.contiguous() for part in quantised.split_with_sizes(counts)]
    scales = list(multiplier.reciprocal().split_with_sizes([count // BLOCK for count in counts]))
    if out is None:
        return outs, scales
    for target, result in zip([*out[0], *out[1]], outs + scales, strict=True):
        target.copy_(result)
    return list(out[0]), list(out[1])
