"""The Linear layers and the experts in plain torch, on any device."""

import math
from functools import cache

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
    scale = scale.view(torch.uint8) if scale.itemsize == 1 else scale
    return decode(weight.view(torch.uint8), scale, weight.dtype, dtype)


def decode(codes: Tensor, scale: Tensor, kind: torch.dtype, dtype: torch.dtype) -> Tensor:
    """The same for the bytes of [..., N, K] weights of this kind, and of their scales if E8M0.

    It looks each byte up, because Atlas A2 and A3 have no cast from FP8 or E8M0.
    """
    # bf16 holds every code times a power of two.
    is_exact = dtype == torch.bfloat16 and scale.itemsize == 1
    wide = dtype if is_exact else torch.promote_types(dtype, torch.float32)
    values = _looked_up(codes, kind, wide)
    scale = _looked_up(scale, torch.float8_e8m0fnu, wide) if scale.itemsize == 1 else scale
    rows, columns = BLOCKS[kind]
    if rows > 1:
        scale = scale[..., None, :].expand(*scale.shape[:-1], rows, -1).flatten(-3, -2)
    scale, whole = scale[..., : values.shape[-2], :], values.shape[-1] // columns
    torch.unflatten(values[..., : whole * columns], -1, (whole, columns)).mul_(
        scale[..., :whole, None]
    )
    if whole < scale.shape[-1]:
        values[..., whole * columns :] *= scale[..., whole:]
    return values.to(dtype)


def _looked_up(codes: Tensor, kind: torch.dtype, dtype: torch.dtype) -> Tensor:
    # A compiler's tensors must not be kept, and it folds the table into its graph.
    is_kept = type(codes) is Tensor and not torch.compiler.is_compiling()
    table = (_kept_table if is_kept else _table)(kind, dtype, codes.device)
    return torch.embedding(table, codes.int()).flatten(-2)


def _table(kind: torch.dtype, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Row n holds the values of byte n: one, or for FP4 two."""
    if kind.is_floating_point:
        values = torch.arange(256, device="cpu").byte().view(kind).float()[:, None]
    else:
        nibbles = torch.tensor([*_E2M1, *(-float(n) for n in _E2M1)], device="cpu")
        values = torch.cartesian_prod(nibbles, nibbles).flip(1)
    return values.to(dtype).to(device)


_kept_table = cache(_table)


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
