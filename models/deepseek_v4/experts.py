"""DeepSeek-V4's experts are so wide that one at a time beats torch's grouped matmul."""

from typing import Any

from torch import Tensor

from ..linear.stacked import FusedExperts, one_by_one


class LoopedExperts(FusedExperts):
    """Stands in for the forward of a DeepseekV4Experts."""

    def in_torch(self, args: Any, gate_up: Tensor, down: Tensor, limit: float) -> Any:
        hidden, choices, shares = args
        return one_by_one(hidden, choices, shares, gate_up, down, limit)
