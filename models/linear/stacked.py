"""transformers' stacked experts on the CPU.

Its grouped matmul copies each token for every expert that it chose, several times over.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...ops.linear import routed_experts
from ..backends import runs_cpu_kernels
from ..patching.derivatives import is_exporting, needs_gradients, suit_cpu_kernels
from .dense import are_ordinary, kernel_is_faster, kernel_linear
from .experts import are_routes, routed_sum
from .gate import gated, silu_limit
from .matmuls import Fp32Matmuls

_PLAIN_TORCH = ("auto", "grouped_mm", "batched_mm", "eager", None)
#: So few tokens wait only for memory, and the kernel saves torch's many calls on any chip.
_DECODE_TOKENS = 4


class FusedExperts(Fp32Matmuls):
    """One kernel call. For gradients, the same steps are taken one expert at a time."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        experts = self.layer
        limit = silu_limit(experts, type(experts))
        if (
            kwargs
            or len(args) != 3
            or limit is None
            or experts.config._experts_implementation not in _PLAIN_TORCH
            or not (are_routes(*args) and runs_cpu_kernels(args[0]))
            or is_exporting()
        ):
            return super().run(*args, **kwargs)
        hidden, choices, shares = args
        # Read once: an adapter computes them at each read.
        gate_up, down = experts.gate_up_proj, experts.down_proj
        if not (suit_cpu_kernels(gate_up, down) and are_ordinary(hidden, gate_up, down)):
            return super().run(*args)
        is_read_in_place = gate_up.stride(2) == down.stride(2) == 1
        is_faster = len(hidden) <= _DECODE_TOKENS or kernel_is_faster(hidden.dtype, len(hidden))
        if not (is_read_in_place and is_faster):
            return self.in_torch(args, gate_up, down, limit)
        if needs_gradients(hidden, shares, gate_up, down):
            return one_by_one(kernel_linear, args, gate_up, down, limit)
        total = routed_experts(hidden, choices, shares, *gate_up.chunk(2, 1), down, limit=limit)
        return total.to(hidden.dtype)

    def in_torch(self, args: Any, gate_up: Tensor, down: Tensor, limit: float) -> Any:
        return super().run(*args)


def one_by_one(
    linear: Callable[[Tensor, Tensor], Tensor], args: Any, gate_up: Any, down: Any, limit: float
) -> Tensor:
    # The backward pass of picking one expert would fill a gradient for all.
    gate_up, down = (each.unbind() if needs_gradients(each) else each for each in (gate_up, down))

    def run(number: int, rows: Tensor) -> Tensor:
        gate, up = linear(rows, gate_up[number]).chunk(2, -1)
        return linear(gated(gate, up, limit), down[number])

    hidden, choices, shares = args
    return routed_sum(hidden, choices, shares, run, range(len(down)).__contains__).to(hidden.dtype)
