"""The norm, the rope and the gate of attention's [B, T, H, D] heads: one pass each on the CPU."""

from typing import Any

import torch
from torch import Tensor

from ...ops.norm_rope import norm_rope, plain_backward
from ..backends import runs_cpu_kernels
from ..patching.classes import class_name
from ..patching.derivatives import suit_cpu_kernels, with_plain_backward
from ..patching.modules import can_skip
from .classes import NORM_STAND_INS
from .norms import FusedNorm, FusedPlainNorm, fused_norm

#: cos and sin, each [B or 1, T, R].
Rotation = tuple[Tensor, Tensor]
#: Each kind of norm -> its name for eps, and what it adds to its weight.
_NORMS: dict[object, tuple[str, float]] = {
    FusedNorm: ("eps", 1.0),
    FusedPlainNorm: ("variance_epsilon", 0.0),
}


def rotate_heads(heads: Tensor, rotation: Rotation | None, norm: Any = None) -> Tensor:
    """The norm if there is one, and then the rope on the first R values."""
    weight, eps, offset = None, None, 0.0
    if norm is not None:
        if rotation is None or not _can_fuse(norm, heads, rotation):
            return rotate_heads(norm(heads), rotation)
        name, offset = _NORMS[NORM_STAND_INS[class_name(norm)]]
        weight, eps = norm.weight, getattr(norm, name)
    elif rotation is None:
        return heads
    elif not _suit(rotation, heads):
        return _rotate_in_torch(heads, *(part[:, :, None] for part in rotation))
    cos, sin = (part.expand(*heads.shape[:2], part.shape[-1]).flatten(0, 1) for part in rotation)
    arguments = heads.flatten(0, 1), weight, cos, sin, eps, offset, True
    turned: Tensor = with_plain_backward(norm_rope, plain_backward.norm_rope, *arguments)
    return turned.view(heads.shape)


def gate_heads(heads: Tensor, gate: Tensor) -> Tensor:
    if not (heads.dtype == gate.dtype and runs_cpu_kernels(gate) and suit_cpu_kernels(heads, gate)):
        return heads * gate.sigmoid()
    return fused_norm(heads, None, gate, sigmoid=True)


def _can_fuse(norm: Any, heads: Tensor, rotation: Rotation) -> bool:
    name = class_name(norm)
    return (
        _suit(rotation, heads)
        and NORM_STAND_INS.get(name) in _NORMS
        and can_skip(norm, name)
        and suit_cpu_kernels(norm.weight)
    )


def _suit(rotation: Rotation, heads: Tensor) -> bool:
    """The backward pass has no gradient for a rotation that is learnt."""
    is_learnt = rotation[0].requires_grad
    return suit_cpu_kernels(heads, *rotation) and runs_cpu_kernels(heads) and not is_learnt


def _rotate_in_torch(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, kept = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
    first, second = turned.chunk(2, -1)
    turned = turned * cos + torch.cat([-second, first], -1) * sin
    return torch.cat([turned.to(heads.dtype), kept], -1)
