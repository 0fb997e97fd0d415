"""A Linear layer that reads FP4 and FP8 weights in place. Private to the models; CPU only."""

from torch import Tensor

from ..runtime.pytorch.replay import replayed
from . import native
from . import reference as reference


@replayed
def packed_linear(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """[M, K] x times the scaled weight's transpose: summed in fp32, and rounded once.

    Args:
        weight: [N, K] float8_e4m3fn, with a scale for each block of 128 x 128. Or [N, K / 2] int8
            or uint8: E2M1, the low nibble first, with a scale for each 32 of a row.
        scale: float32, or E8M0 as uint8 or float8_e8m0fnu.
    """
    reference.check_packing(weight, scale)
    if x.ndim != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}, expected [tokens, inputs]")
    return native.packed_linear(x, weight, scale)
