"""The MLP, with its gate inside the matmul, or else as one pass over memory."""

from typing import Any

from ..linear.gate import is_plain_silu
from ..linear.joined import project, project_gated
from ..patching.modules import is_hooked
from ..patching.stand_in import StandIn
from ..recomputing import recomputing
from .norms import can_fuse, fused_norm


class FusedMlp(StandIn):
    """The MLP. A Linear layer that has hooks or an adapter is still called."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        mlp = self.layer
        if kwargs or len(args) != 1 or not is_plain_silu(mlp.act_fn):
            return self.stock(*args, **kwargs)
        if (product := project_gated(args[0], mlp.gate_proj, mlp.up_proj)) is not None:
            return mlp.down_proj(product)
        gate, up = project(args[0], mlp.gate_proj, mlp.up_proj)
        if not can_fuse(self, up, None, gate):
            gate = mlp.act_fn(gate)
            product = gate * up
        else:
            product = fused_norm(up, None, gate)
            # A hook may write to `product.data`, as quantisers do, and that leaves no trace.
            if product.requires_grad and not any(map(is_hooked, mlp.down_proj.modules())):
                with recomputing(product, fused_norm, up, None, gate):
                    return mlp.down_proj(product)
        del gate, up
        return mlp.down_proj(product)
