"""Which gates the kernels can compute."""

import math
from typing import Any

from torch import Tensor, nn

from ...ops.gated_norm import gated_norm
from ..patching.derivatives import differentiable_twice
from ..patching.modules import has_stock_forward, is_hooked

#: Those of transformers' `_apply_gate` that are a SiLU gate -> whether the experts have a `limit`.
_SILU_GATES = {"_default_apply_gate": False, "DeepseekV4Experts._apply_gate": True}
#: What `use_experts_implementation` may say otherwise.
_USUAL_LAYOUT = {
    "has_gate": True,
    "has_bias": False,
    "has_post_expert_norm": False,
    "is_concatenated": True,
    "is_transposed": False,
}


def is_plain_silu(activation: nn.Module) -> bool:
    """A hook on the activation needs the very tensor that fusing leaves out."""
    is_silu = type(activation).__name__ in ("SiLUActivation", "SiLU")
    return is_silu and has_stock_forward(activation) and not is_hooked(activation)


def silu_limit(experts: Any, cls: type) -> float | None:
    """The limit of stacked experts of transformers' class `cls`. None if they gate otherwise."""
    own = vars(experts)
    method: Any = own.get("_apply_gate", getattr(cls, "_apply_gate", None))
    has_limit = _SILU_GATES.get(getattr(method, "__qualname__", ""))
    is_usual = all(own.get(name, usual) == usual for name, usual in _USUAL_LAYOUT.items())
    if has_limit is None or not is_usual or not is_plain_silu(getattr(experts, "act_fn", experts)):
        return None
    return float(experts.limit) if has_limit else math.inf


def gated(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    """As the fused kernels compute it, but with gradients."""
    if limit != math.inf:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    with differentiable_twice():
        return gated_norm(up, None, gate, 0.0, 0.0)
