"""transformers' stacked experts on the CPU, one at a time.

Its grouped matmul copies each token for every expert that it chose, several times over.
"""

from typing import Any

import torch
from torch import Tensor

from ..linear.dense import fastest_linear
from ..linear.experts import routed_sum
from ..patching.derivatives import needs_gradients, suit_cpu_kernels
from ..patching.stand_in import StandIn

_PLAIN_TORCH = ("auto", "grouped_mm", "batched_mm", "eager", None)


class LoopedExperts(StandIn):
    """Stands in for the forward of a DeepseekV4Experts."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        experts = self.layer
        if kwargs or len(args) != 3:
            return self.stock(*args, **kwargs)
        hidden, choices, shares = args
        # Read once: an adapter computes them at each read.
        weights: Any = experts.gate_up_proj, experts.down_proj
        if (
            experts.config._experts_implementation not in _PLAIN_TORCH
            or not suit_cpu_kernels(hidden, shares, *weights)
            or torch.is_autocast_enabled("cpu")
        ):
            return self.stock(*args)
        # The backward pass of picking one expert would fill a gradient for all.
        gate_up, down = (each.unbind() if needs_gradients(each) else each for each in weights)

        def run(number: int, rows: Tensor) -> Tensor:
            gated = experts._apply_gate(fastest_linear(rows, gate_up[number]))
            return fastest_linear(gated, down[number])

        # The number after the last expert's stands for none.
        return routed_sum(hidden, choices, shares, run, experts.num_experts.__ne__).to(hidden.dtype)
