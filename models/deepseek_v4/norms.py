"""DeepSeek-V4's RMSNorms and rope: one pass over memory with a kernel, or else the stock code."""

from typing import Any

from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

from ...ops.gated_norm import gated_norm
from ...ops.gated_norm.native import ENTRY
from ...ops.norm_rope import norm_rope, plain_backward
from ..backends import runs_cpu_kernels
from ..patching.derivatives import differentiable_twice, suit_cpu_kernels, with_plain_backward
from ..patching.modules import can_skip
from .kernel_limits import replaces_stock

Rotation = tuple[Tensor, Tensor]

WEIGHTED, UNWEIGHTED = "DeepseekV4RMSNorm", "DeepseekV4UnweightedRMSNorm"


def normalise(norm: Any, x: Tensor) -> Tensor:
    if can_skip(norm, WEIGHTED) and replaces_stock(
        ENTRY, norm, x, norm.weight, normalised_width=len(norm.weight)
    ):
        with differentiable_twice():
            return gated_norm(x, norm.weight, None, norm.variance_epsilon, 0.0)
    normed: Tensor = norm(x)
    return normed


def rotate(heads: Tensor, rotation: Rotation, norm: Any = None) -> Tensor:
    """[B, S, H, D] heads, after the norm if there is one. The rotation is [B or 1, S, R] twice."""
    weight, eps = None, None
    if norm is not None:
        weight = getattr(norm, "weight", None)
        kind, tensors = (UNWEIGHTED, [heads]) if weight is None else (WEIGHTED, [heads, weight])
        if not can_skip(norm, kind) or not _suit(rotation, *tensors):
            return rotate(normalise(norm, heads), rotation)
        eps = norm.variance_epsilon
    elif not _suit(rotation, heads):
        return apply_rotary_pos_emb(heads, *rotation, unsqueeze_dim=2)
    cos, sin = (part.expand(*heads.shape[:2], part.shape[-1]).flatten(0, 1) for part in rotation)
    arguments = heads.flatten(0, 1), weight, cos, sin, eps
    turned: Tensor = with_plain_backward(norm_rope, plain_backward.norm_rope, *arguments)
    return turned.view(heads.shape)


def _suit(rotation: Rotation, *tensors: Tensor) -> bool:
    """The backward pass has no gradient for a rotation that is learnt."""
    is_learnt = rotation[0].requires_grad
    return runs_cpu_kernels(tensors[0]) and suit_cpu_kernels(*tensors, *rotation) and not is_learnt
