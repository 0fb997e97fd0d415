"""transformers' full-attention layer, given the step in which its tokens meet.

`patch` gives it that of one process, and `parallelize` one that spans the ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..linear.joined import project
from ..patching.classes import class_name
from .heads import Rotation, gate_heads, rotate_heads

#: From the layer, q [B, T, H, D] and the new k and v [B, T, Hkv, D] to heads of q's shape.
Attend = Callable[[Any, Tensor, Tensor, Tensor], Tensor]


def run_attention(layer: Any, hidden: Tensor, rotation: Rotation | None, attend: Attend) -> Tensor:
    """The layer on [B, T, hidden]. The hooks and adapters of its children run."""
    name, gate = class_name(layer), None
    q, k, v = project(hidden, layer.q_proj, layer.k_proj, layer.v_proj)
    q_norm, k_norm = layer.q_norm, layer.k_norm
    if name.startswith("Olmo"):
        # Its norms span all the heads.
        q, k, q_norm, k_norm = q_norm(q), k_norm(k), None, None
    q, k, v = (torch.unflatten(part, 2, (-1, layer.head_dim)) for part in (q, k, v))
    if name.startswith("Qwen"):
        q, gate = torch.unflatten(q, 2, (-1, 2)).unbind(3)
    q, k = rotate_heads(q, rotation, q_norm), rotate_heads(k, rotation, k_norm)
    mixed = attend(layer, q, k, v)
    del q, k, v
    output: Tensor = layer.o_proj((mixed if gate is None else gate_heads(mixed, gate)).flatten(2))
    return output
