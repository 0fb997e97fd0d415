"""The registered operators of Linear layers and experts, and their calls into the library."""

from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from ..runtime.library.limits import Takes
from ..runtime.pytorch.checks import FLOATS
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register
from . import on_torch, reference

_PACKED = "fp8", "fp4"
LINEAR = EntryPoint("pk_private_linear", __file__, triton=Takes(format=_PACKED))
_STACKED = Takes(format=_PACKED, without=("addresses",))
EXPERTS = EntryPoint("pk_private_routed_experts", __file__, triton=_STACKED)
ROUNDING = EntryPoint("pk_private_round_rows", __file__)
_MOST_INT8_INPUTS = 1 << 17
_STACKS = "gate", "up", "down", "gate_scale", "up_scale", "down_scale"


class Format(IntEnum):
    FLOAT = 0
    INT8 = 1
    FP8 = 2
    FP4 = 3


def _format_of(weight: Tensor, scale: Tensor | None) -> Format:
    if weight.ndim != 2:
        raise ValueError(f"weight has shape {tuple(weight.shape)}, expected two axes")
    if scale is None:
        if weight.dtype not in FLOATS:
            raise TypeError(f"weight is {weight.dtype} and has no scale, expected floats")
        return Format.FLOAT
    if not reference.is_int8(weight, scale):
        reference.check_packing(weight, scale)
        return Format.FP8 if weight.is_floating_point() else Format.FP4
    if (weight.dtype, scale.dtype, scale.ndim) != (torch.int8, torch.float32, 1):
        raise TypeError(
            f"weight is {weight.dtype}, with a {scale.dtype} scale of shape {tuple(scale.shape)}; "
            "expected int8, with a float32 scale for each row"
        )
    return Format.INT8


def _shared_format(weights: list[Tensor], scales: list[Tensor | None]) -> int:
    first, *others = map(_format_of, weights, scales)
    if any(other != first for other in others):
        raise TypeError("the weights of one call differ in format, expected the same")
    return first


def _as_bytes(tensor: Tensor | None) -> Tensor | None:
    return tensor.view(torch.uint8) if tensor is not None and tensor.itemsize == 1 else tensor


def _rows(x: Tensor) -> Tensor:
    if x.ndim == 0 or x.dtype not in FLOATS:
        raise TypeError(f"x is {x.dtype} of shape {tuple(x.shape)}, expected rows of floats")
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _check_devices(x: Tensor, *others: Tensor | None) -> None:
    if any(each is not None and each.device != x.device for each in others):
        raise ValueError(f"x is on {x.device}, expected every other tensor there too")


def _allocate(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _allocate_each(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
    return [_allocate(x, weight) for weight in weights]


def _suits_torch(x: Tensor, layers: list[Any]) -> bool:
    """The library words the error if a size is wrong."""
    columns = x.shape[1] + -x.shape[1] % reference.ROTATED
    return (
        on_torch.torch_multiplies_int8(len(x))
        and 0 < columns <= _MOST_INT8_INPUTS
        and all(w.shape == (len(scale), columns) for w, scale, _ in layers)
        and all(bias is None or bias.shape == scale.shape for _, scale, bias in layers)
    )


def _multiply(
    x: Tensor,
    weights: list[Tensor],
    scales: list[Tensor | None],
    biases: list[Tensor | None],
    limit: float | None = None,
) -> list[Tensor]:
    fields: dict[str, Any] = {"x": _rows(x), "format": _shared_format(weights, scales)}
    _check_devices(x, *weights, *scales, *biases)
    for bias in biases:
        if bias is not None and (bias.ndim != 1 or bias.dtype not in FLOATS):
            raise TypeError(
                f"bias is {bias.dtype} of shape {tuple(bias.shape)}, expected a float row"
            )
    outputs = _allocate_each(x, weights if limit is None else weights[:1])
    layers: list[Any] = list(zip(weights, scales, biases, strict=True))
    if fields["format"] == Format.INT8 and limit is None and _suits_torch(fields["x"], layers):
        codes, factors = _round_rows(fields["x"])
        for (weight, scale, bias), out in zip(layers, outputs, strict=True):
            on_torch.multiply(codes, factors, weight, scale, bias, _rows(out))
        return outputs
    dense: list[str] = []
    for n, (weight, scale, bias) in enumerate(layers):
        end = n or ""
        fields |= {f"weight{end}": _as_bytes(weight), f"scale{end}": _as_bytes(scale)}
        fields |= {f"bias{end}": bias, f"out{end}": _rows(outputs[n]) if outputs[n:] else None}
        dense += f"weight{end}", f"scale{end}"
    LINEAR(x.device, rows=dense, **fields, is_gated=limit is not None, limit=limit)
    return outputs


def _linear(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    return _multiply(x, [weight], [scale], [bias])[0]


def _linears(
    x: Tensor, weights: list[Tensor], scales: list[Tensor | None], biases: list[Tensor | None]
) -> list[Tensor]:
    return _multiply(x, weights, scales, biases)


def _gated_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    weight1: Tensor,
    scale1: Tensor | None,
    limit: float,
) -> Tensor:
    return _multiply(x, [weight, weight1], [scale, scale1], [None, None], limit)[0]


def _allocate_total(x: Tensor) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float32)


def _route(x: Tensor, choices: Tensor, shares: Tensor, stacks: list[Any], **fields: Any) -> Tensor:
    _check_devices(x, choices, shares, *stacks)
    if not x.ndim == choices.ndim == shares.ndim == 2 or any(t.ndim != 3 for t in stacks[:3]):
        raise ValueError("expected two axes in x, choices and shares, and three in each weight")
    if choices.dtype not in (torch.int32, torch.int64) or shares.dtype not in FLOATS:
        raise TypeError(
            f"choices is {choices.dtype} and shares {shares.dtype}, expected int, float"
        )
    firsts = [None if t is None else t.new_empty(t.shape[1:], device="meta") for t in stacks]
    fields |= dict(zip(_STACKS, map(_as_bytes, stacks), strict=True))
    out, format = _allocate_total(x), _shared_format(firsts[:3], firsts[3:])  # type: ignore[arg-type]
    EXPERTS(
        x.device,
        _STACKS,
        x=_rows(x),
        choices=choices,
        shares=shares,
        out=out,
        format=format,
        **fields,
    )
    return out


def _routed_experts(
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    gate_scale: Tensor | None,
    up_scale: Tensor | None,
    down_scale: Tensor | None,
    limit: float,
) -> Tensor:
    return _route(
        x, choices, shares, [gate, up, down, gate_scale, up_scale, down_scale], limit=limit
    )


def _allocate_kept(x: Tensor, choices: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    return _allocate_total(x), x.new_empty(choices.numel(), 2 * gate.shape[1])


def _keeping_experts(
    x: Tensor, choices: Tensor, shares: Tensor, gate: Tensor, up: Tensor, down: Tensor, limit: float
) -> tuple[Tensor, Tensor]:
    _, kept = _allocate_kept(x, choices, gate)
    return _route(x, choices, shares, [gate, up, down, *[None] * 3], limit=limit, kept=kept), kept


def _listed_experts(
    x: Tensor,
    choices: Tensor,
    shares: Tensor,
    weights: list[Tensor],
    scales: list[Tensor | None],
    limit: float,
) -> Tensor:
    """The first expert describes them all, and a table gives each one's addresses."""
    given = (
        t for n in range(0, len(weights), 3) for t in (*weights[n : n + 3], *scales[n : n + 3])
    )
    tensors = [None if t is None else t.contiguous() for t in given]
    kinds = [None if t is None else (t.shape, t.dtype, t.device) for t in tensors]
    if kinds[6:] != kinds[:-6]:
        raise ValueError("the experts differ in shape, dtype or device, expected them alike")
    stacks = [None if t is None else t.expand(len(tensors) // 6, *t.shape) for t in tensors[:6]]
    addresses = [0 if t is None else t.data_ptr() for t in tensors]
    return _route(x, choices, shares, stacks, limit=limit, addresses=addresses)


def _allocate_codes(x: Tensor) -> tuple[Tensor, Tensor]:
    columns = x.shape[-1] + -x.shape[-1] % reference.ROTATED
    codes = x.new_empty(*x.shape[:-1], columns, dtype=torch.int8)
    return codes, x.new_empty(x.shape[:-1], dtype=torch.float32)


def _round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    rows, (codes, scales) = _rows(x), _allocate_codes(x)
    flat = _as_bytes(codes.view(len(rows), codes.shape[-1]))
    ROUNDING(x.device, x=rows, codes=flat, scales=scales.view(-1))
    return codes, scales


linear = register("_linear", _linear, _allocate)
linears = register("_linears", _linears, _allocate_each)
gated_linear = register("_gated_linear", _gated_linear, _allocate)
routed_experts = register("_routed_experts", _routed_experts, _allocate_total)
keeping_experts = register("_keeping_experts", _keeping_experts, _allocate_kept)
listed_experts = register("_listed_experts", _listed_experts, _allocate_total)
round_rows = register("_round_rows", _round_rows, _allocate_codes)
