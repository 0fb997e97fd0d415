"""The model's RMSNorms, each as one pass over memory.

Each takes its tensors by position, as the models pass them. Any other call is the stock code's.
"""

from typing import Any

import torch
from torch import Tensor

from ...ops.gated_norm import gated_norm
from ...ops.gated_norm.native import ENTRY
from ...ops.runtime.pytorch.checks import FLOATS
from ..backends import is_trained, refusal, runs_cpu_kernels
from ..patching.derivatives import differentiable_twice, is_plain_tensor, needs_other_derivatives
from ..patching.pickles import moved_names
from ..patching.stand_in import StandIn

__getattr__ = moved_names(__name__)


class FusedNorm(StandIn):
    """The zero-centred RMSNorm, which scales by 1 + weight."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        norm = self.layer
        grouped = vars(norm).get("group_size") is not None
        if kwargs or len(args) != 1 or grouped or not can_fuse(self, args[0], norm.weight, None):
            return self.stock(*args, **kwargs)
        return fused_norm(args[0], norm.weight, None, norm.eps, 1.0)


class FusedPlainNorm(StandIn):
    """The RMSNorm that scales by its weight."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        norm = self.layer
        if kwargs or len(args) != 1 or not can_fuse(self, args[0], norm.weight, None):
            return self.stock(*args, **kwargs)
        return fused_norm(args[0], norm.weight, None, norm.variance_epsilon, 0.0)


class FusedGatedNorm(StandIn):
    """The RMSNorm after the delta rule."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        norm = self.layer
        usual = not kwargs and len(args) == 2 and args[1] is not None
        sigmoid = usual and norm.activation == "sigmoid" and runs_cpu_kernels(args[0])
        usual = usual and (sigmoid or norm.activation == "silu")
        if not usual or not can_fuse(self, args[0], norm.weight, args[1]):
            return self.stock(*args, **kwargs)
        return fused_norm(args[0], norm.weight, args[1], norm.variance_epsilon, 0.0, sigmoid)


def fused_norm(
    x: Tensor,
    weight: Tensor | None,
    gate: Tensor | None,
    eps: float = 0.0,
    offset: float = 0.0,
    sigmoid: bool = False,
) -> Tensor:
    if not torch.is_grad_enabled():
        return gated_norm(x, weight, gate, eps, offset, sigmoid)
    with differentiable_twice():
        return gated_norm(x, weight, gate, eps, offset, sigmoid)


def can_fuse(stand_in: StandIn, x: Tensor, weight: Tensor | None, gate: Tensor | None) -> bool:
    """Anything unusual is left to the stock code, which also words the error if there is one."""
    tensors = [t for t in (x, weight, gate) if t is not None]
    # The compiler fuses plain torch itself, and with its neighbours.
    return (
        not torch.compiler.is_compiling()
        and not needs_other_derivatives(*tensors)
        and all(is_plain_tensor(t) and t.dtype in FLOATS for t in tensors)
        and x.dim() > 0
        and x.numel() > 0
        and (weight is None or weight.shape == x.shape[-1:])
        and (gate is None or (gate.shape == x.shape and gate.dtype == x.dtype))
        and (all(map(runs_cpu_kernels, tensors)) or _is_served(stand_in, x, weight, gate))
    )


def _is_served(stand_in: StandIn, x: Tensor, weight: Tensor | None, gate: Tensor | None) -> bool:
    if x.is_meta or any(t is not None and t.device != x.device for t in (weight, gate)):
        return False
    # Autograd's backward pass of the stock code moves less than ours in plain torch.
    if is_trained(stand_in.layer, *(t for t in (x, gate) if t is not None)):
        return False
    width = 0 if weight is None else len(weight)
    if reason := refusal(x.device, ENTRY, dtype=x.dtype, normalised_width=width):
        stand_in.fallbacks.tell(f"prefillkit runs transformers' norms because of {reason}")
    return not reason
