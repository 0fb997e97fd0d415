"""The Linear layers and the experts in plain torch, on any device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.pytorch.plain import compute_dtype

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
#: The rows and columns that share a scale, by the weight's dtype.
BLOCKS = {torch.int8: (1, 32), torch.uint8: (1, 32), torch.float8_e4m3fn: (128, 128)}
#: int8 weights, and their inputs, are rotated within each this many channels.
ROTATED = 64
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


def is_int8(weight: Tensor, scale: Tensor | None) -> bool:
    """FP4 may come as int8 too, but has scales along each row."""
    return scale is not None and scale.ndim < weight.ndim


def rotate(x: Tensor) -> Tensor:
    """Padded with zeros, and times Sylvester's orthonormal Hadamard matrix. That undoes itself."""
    x = functional.pad(x.to(compute_dtype(x)), (0, -x.shape[-1] % ROTATED))
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // ROTATED, ROTATED) / math.sqrt(ROTATED)
    for _ in range(ROTATED.bit_length() - 1):
        even, odd = blocks[..., 0::2], blocks[..., 1::2]
        blocks = torch.cat([even + odd, even - odd], -1)
    return blocks.flatten(-2)


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The definition of `prefillkit.ops.linear.round_rows`, to the bit."""
    x = rotate(x.float())
    largest = functional.pad(x.abs(), (0, 1), value=2.0**-100).amax(-1)
    inverse = largest.new_tensor(127) / largest
    return (x * inverse[..., None]).nan_to_num(0).round().to(torch.int8), largest / 127


def linear(
    x: Tensor, weight: Tensor, scale: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """The definition of `prefillkit.ops.linear.linear`."""
    dtype = compute_dtype(x)
    if scale is None:
        y = functional.linear(x.to(dtype), weight.to(dtype))
    elif is_int8(weight, scale):
        codes, factors = round_rows(x)
        y = (codes.double() @ weight.double().T).to(dtype) * factors[..., None] * scale
    else:
        y = functional.linear(x.to(dtype), unpack(weight, scale, dtype))
    return (y if bias is None else y + bias).to(x.dtype)


def gated_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    weight1: Tensor,
    scale1: Tensor | None,
    limit: float = math.inf,
) -> Tensor:
    """The definition of `prefillkit.ops.linear.gated_linear`."""
    gate = linear(x, weight, scale).clamp(max=limit).to(compute_dtype(x))
    return (functional.silu(gate) * linear(x, weight1, scale1).clamp(-limit, limit)).to(x.dtype)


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
    """The definition of `prefillkit.ops.linear.routed_experts`."""
    total = x.new_zeros(x.shape, dtype=compute_dtype(x))
    for n in range(len(gate)):
        tokens, places = torch.where(choices == n)
        scales = [None if each is None else each[n] for each in (gate_scale, up_scale, down_scale)]
        gated = gated_linear(x[tokens], gate[n], scales[0], up[n], scales[1], limit)
        output = linear(gated, down[n], scales[2]).to(total.dtype)
        total.index_add_(0, tokens, output * shares[tokens, places, None])
    return total
