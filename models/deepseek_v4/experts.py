"""transformers' stacked experts on the CPU, one at a time.

Its grouped matmul copies each token for every expert that it chose, several times over.
"""

from typing import Any

import torch
from torch import Tensor

from ..experts import routed_sum
from ..linear import fastest_linear
from ..patching.derivatives import suit_cpu_kernels
from ..patching.stand_in import StandIn

_PLAIN_TORCH = ("auto", "grouped_mm", "batched_mm", "eager", None)


class LoopedExperts(StandIn):
    """Stands in for the forward of a DeepseekV4Experts."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        experts = self.layer
        if kwargs or len(args) != 3 or not self._suits(args[0], args[2]):
            return self.stock(*args, **kwargs)
        hidden, choices, weights = args
        # The number after the last expert's stands for none.
        total = routed_sum(hidden, choices, weights, self._run, experts.num_experts.__ne__)
        return total.to(hidden.dtype)

    def _suits(self, hidden: Tensor, weights: Tensor) -> bool:
        experts = self.layer
        return (
            experts.config._experts_implementation in _PLAIN_TORCH
            and suit_cpu_kernels(hidden, weights, experts.gate_up_proj, experts.down_proj)
            and not torch.is_autocast_enabled("cpu")
        )

    def _run(self, number: int, rows: Tensor) -> Tensor:
        gated = self.layer._apply_gate(fastest_linear(rows, self.layer.gate_up_proj[number]))
        return fastest_linear(gated, self.layer.down_proj[number])
