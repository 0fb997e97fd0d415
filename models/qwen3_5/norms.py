"""The model's RMSNorms and the gates of its MLPs, each as one pass over memory on the CPU.

Each takes its tensors by position, as the models pass them. Any other call is the stock code's.
"""

from typing import Any

from torch import Tensor, nn

from ...ops.gated_norm import gated_norm
from ..stand_in import StandIn, has_stock_forward, is_hooked, suit_cpu_kernels


class FusedNorm(StandIn):
    """The zero-centred RMSNorm, which scales by 1 + weight."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        norm = self.layer
        grouped = vars(norm).get("group_size") is not None
        if kwargs or len(args) != 1 or grouped or not _can_fuse(args[0], norm.weight, None):
            return self.stock(*args, **kwargs)
        return gated_norm(args[0], norm.weight, None, norm.eps, 1.0)


class FusedPlainNorm(StandIn):
    """The RMSNorm that scales by its weight."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        norm = self.layer
        if kwargs or len(args) != 1 or not _can_fuse(args[0], norm.weight, None):
            return self.stock(*args, **kwargs)
        return gated_norm(args[0], norm.weight, None, norm.variance_epsilon, 0.0)


class FusedGatedNorm(StandIn):
    """The RMSNorm after the delta rule."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        norm = self.layer
        usual = not kwargs and len(args) == 2 and args[1] is not None and norm.activation == "silu"
        if not usual or not _can_fuse(args[0], norm.weight, args[1]):
            return self.stock(*args, **kwargs)
        return gated_norm(args[0], norm.weight, args[1], norm.variance_epsilon, 0.0)


class FusedMlp(StandIn):
    """The MLP. Its Linear layers are still called, so their hooks and adapters run."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        mlp = self.layer
        if kwargs or len(args) != 1 or not _is_plain_silu(mlp.act_fn):
            return self.stock(*args, **kwargs)
        gate, up = mlp.gate_proj(args[0]), mlp.up_proj(args[0])
        fuses = _can_fuse(up, None, gate)
        return mlp.down_proj(
            gated_norm(up, None, gate, 0.0, 0.0) if fuses else mlp.act_fn(gate) * up
        )


def _is_plain_silu(activation: nn.Module) -> bool:
    """A hook on the activation needs the very tensor that fusing leaves out."""
    is_silu = type(activation).__name__ in ("SiLUActivation", "SiLU")
    return is_silu and has_stock_forward(activation) and not is_hooked(activation)


def _can_fuse(x: Tensor, weight: Tensor | None, gate: Tensor | None) -> bool:
    """Anything unusual is left to the stock code, which also words the error if there is one."""
    return (
        suit_cpu_kernels(*(t for t in (x, weight, gate) if t is not None))
        and x.dim() > 0
        and x.numel() > 0
        and (weight is None or weight.shape == x.shape[-1:])
        and (gate is None or (gate.shape == x.shape and gate.dtype == x.dtype))
    )
