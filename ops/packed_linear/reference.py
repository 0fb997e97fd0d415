"""packed_linear in plain torch, on any device."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..runtime.pytorch.plain import compute_dtype

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
#: The rows and columns that share a scale, by the weight's dtype.
BLOCKS = {torch.int8: (1, 32), torch.uint8: (1, 32), torch.float8_e4m3fn: (128, 128)}
_SCALES = (torch.float32, torch.uint8, torch.float8_e8m0fnu)


def check_packing(weight: Tensor, scale: Tensor) -> None:
    if weight.dtype not in BLOCKS:
        raise TypeError(f"weight is {weight.dtype}, expected int8, uint8 or float8_e4m3fn")
    if scale.dtype not in _SCALES:
        raise TypeError(f"scale is {scale.dtype}, expected float32, uint8 or float8_e8m0fnu")
    if weight.ndim != 2:
        raise ValueError(f"weight has shape {tuple(weight.shape)}, expected two axes")
    sizes = len(weight), weight.shape[1] * (1 if weight.is_floating_point() else 2)
    blocks = tuple(-(-n // block) for n, block in zip(sizes, BLOCKS[weight.dtype], strict=True))
    if scale.shape != blocks:
        raise ValueError(f"scale has shape {tuple(scale.shape)}, expected {blocks}")


def unpack(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The [N, K] weight times its scales, rounded once."""
    check_packing(weight, scale)
    wide = torch.promote_types(dtype, torch.float32)
    if weight.is_floating_point():
        values = weight.to(wide)
    else:
        nibbles = torch.tensor([*_E2M1, *(-n for n in _E2M1)], dtype=wide, device=weight.device)
        # Row 16 * high + low holds both of a byte's values.
        pairs = torch.cartesian_prod(nibbles, nibbles).flip(1)
        values = torch.embedding(pairs, weight.view(torch.uint8).int()).flatten(1)
    scale = (scale.view(torch.float8_e8m0fnu) if scale.itemsize == 1 else scale).to(wide)
    rows, columns = BLOCKS[weight.dtype]
    scale = scale.repeat_interleave(rows, 0)[: len(values)]
    whole = values.shape[1] // columns
    values[:, : whole * columns].view(len(values), whole, columns).mul_(scale[:, :whole, None])
    if whole < scale.shape[1]:
        values[:, whole * columns :] *= scale[:, whole:]
    return values.to(dtype)


def packed_linear(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """The definition of `prefillkit.ops.packed_linear.packed_linear`."""
    dtype = compute_dtype(x)
    return linear(x.to(dtype), unpack(weight, scale, dtype)).to(x.dtype)
