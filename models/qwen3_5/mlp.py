"""The MLP, with its gate as one pass over memory."""

from typing import Any

from torch import nn

from ..linear.joined import project
from ..patching.modules import has_stock_forward, is_hooked
from ..patching.stand_in import StandIn
from ..recomputing import recomputing
from .norms import can_fuse, fused_norm


class FusedMlp(StandIn):
    """The MLP. Its Linear layers are still called, so their hooks and adapters run."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        mlp = self.layer
        if kwargs or len(args) != 1 or not _is_plain_silu(mlp.act_fn):
            return self.stock(*args, **kwargs)
        gate, up = project(args[0], mlp.gate_proj, mlp.up_proj)
        if not can_fuse(self, up, None, gate):
            return mlp.down_proj(mlp.act_fn(gate) * up)
        product = fused_norm(up, None, gate)
        # A hook may write to `product.data`, as quantisers do, and that leaves no trace.
        if not product.requires_grad or any(map(is_hooked, mlp.down_proj.modules())):
            return mlp.down_proj(product)
        with recomputing(product, fused_norm, up, None, gate):
            return mlp.down_proj(product)


def _is_plain_silu(activation: nn.Module) -> bool:
    """A hook on the activation needs the very tensor that fusing leaves out."""
    is_silu = type(activation).__name__ in ("SiLUActivation", "SiLU")
    return is_silu and has_stock_forward(activation) and not is_hooked(activation)
