"""The model's RMSNorms and the gates of its MLPs, each as one pass over memory on the CPU."""

import torch
from torch import Tensor, nn

from ...ops.gated_norm import gated_norm
from ...ops.runtime.checks import FLOATS
from ..stand_in import StandIn, has_stock_forward, is_hooked, is_plain_cpu_tensor, needs_gradients


class FusedNorm(StandIn):
    """The zero-centred RMSNorm, which scales by 1 + weight."""

    def __call__(self, x: Tensor) -> Tensor:
        if not _can_fuse(x, self.layer.weight, None):
            return self.stock(x)
        output: Tensor = gated_norm(x, self.layer.weight, None, self.layer.eps, 1.0)
        return output


class FusedGatedNorm(StandIn):
    """The RMSNorm after the delta rule."""

    def __call__(self, hidden_states: Tensor, gate: Tensor) -> Tensor:
        weight, eps = self.layer.weight, self.layer.variance_epsilon
        if self.layer.activation != "silu" or not _can_fuse(hidden_states, weight, gate):
            return self.stock(hidden_states, gate)
        output: Tensor = gated_norm(hidden_states, weight, gate, eps, 0.0)
        return output


class FusedMlp(StandIn):
    """The MLP. Its Linear layers are still called, so their hooks and adapters run."""

    def __call__(self, x: Tensor) -> Tensor:
        mlp = self.layer
        if not _is_plain_silu(mlp.act_fn):
            return self.stock(x)
        gate, up = mlp.gate_proj(x), mlp.up_proj(x)
        fuses = _can_fuse(up, None, gate)
        output: Tensor = mlp.down_proj(
            gated_norm(up, None, gate, 0.0, 0.0) if fuses else mlp.act_fn(gate) * up
        )
        return output


_STAND_INS = {
    family + kind: stand_in
    for family in ("Qwen3_5", "Qwen3_5Moe", "Qwen3Next")
    for kind, stand_in in (
        ("RMSNorm", FusedNorm),
        ("RMSNormGated", FusedGatedNorm),
        ("MLP", FusedMlp),
    )
}


def fuse_norms(model: nn.Module) -> None:
    for module in model.modules():
        stand_in = _STAND_INS.get(type(module).__name__)
        # Another library's forward may compute something else.
        if stand_in and has_stock_forward(module) and all(p.is_cpu for p in module.parameters()):
            stand_in.install(module)


def _is_plain_silu(activation: nn.Module) -> bool:
    """A hook on the activation needs the very tensor that fusing leaves out."""
    return type(activation).__name__ in ("SiLUActivation", "SiLU") and not is_hooked(activation)


def _can_fuse(x: Tensor, weight: Tensor | None, gate: Tensor | None) -> bool:
    """Anything unusual is left to the stock code, which also words the error if there is one."""
    # The compiler fuses these itself, and with their neighbours.
    if torch.compiler.is_compiling():
        return False
    tensors = [t for t in (x, weight, gate) if t is not None]
    return (
        all(is_plain_cpu_tensor(t) and t.dtype in FLOATS for t in tensors)
        and not needs_gradients(*tensors)
        and x.dim() > 0
        and x.numel() > 0
        and (weight is None or weight.shape == x.shape[-1:])
        and (gate is None or (gate.shape == x.shape and gate.dtype == x.dtype))
    )
