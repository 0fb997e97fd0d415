"""transformers' stacked experts on the CPU.

Its grouped matmul copies each token for every expert that it chose, several times over.
"""

from typing import Any

import torch
from torch import Tensor

from ...ops.linear import keeping_experts, routed_experts
from ...ops.runtime.torch_private import is_batched
from ..backends import runs_cpu_kernels
from ..patching.derivatives import by_autograd, is_exporting, needs_gradients, suit_cpu_kernels
from .dense import are_ordinary, fastest_linear, input_gradient, kernel_is_faster, weight_gradient
from .experts import are_routes, routed_sum
from .gate import gated, silu_limit
from .matmuls import Fp32Matmuls

_PLAIN_TORCH = ("auto", "grouped_mm", "batched_mm", "eager", None)
#: So few tokens wait only for memory, and the kernel saves torch's many calls on any chip.
_DECODE_TOKENS = 4


class FusedExperts(Fp32Matmuls):
    """Stands in for the forward of a module of stacked experts, with one kernel call."""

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
            return _Experts.apply(*args, gate_up, down, limit)
        gate, up = gate_up.chunk(2, 1)
        return routed_experts(hidden, choices, shares, gate, up, down, limit=limit).to(hidden.dtype)

    def in_torch(self, args: Any, gate_up: Tensor, down: Tensor, limit: float) -> Any:
        return super().run(*args)


class _Experts(torch.autograd.Function):
    """It saves only what goes into the gates. A share commutes with the down projection, so the
    backward pass applies it before that, and needs none of the experts' outputs."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        hidden, choices, shares, gate_up, down, ctx.limit = args
        gate, up = gate_up.chunk(2, 1)
        total, kept = keeping_experts(hidden, choices, shares, gate, up, down, ctx.limit)
        ctx.save_for_backward(*args[:5], kept)
        return total.to(hidden.dtype)

    @staticmethod
    @torch.autocast("cpu", enabled=False)  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, choices, shares, gate_up, down, kept = saved = ctx.saved_tensors
        if torch.is_grad_enabled() or is_batched(grad):
            return tuple(by_autograd(one_by_one, grad, *saved[:5], ctx.limit))
        chosen, order = choices.flatten().sort(stable=True)
        is_expert = (chosen >= 0) & (chosen < len(down))
        order, counts = order[is_expert], chosen[is_expert].bincount(minlength=len(down)).tolist()
        tokens = torch.split(order // choices.shape[1], counts)
        with torch.enable_grad():
            inputs = [t.detach().requires_grad_() for t in (kept[: len(order)], shares)]
            gate, up = inputs[0].chunk(2, 1)
            product = (gated(gate, up, ctx.limit) * inputs[1].flatten()[order, None]).to(up.dtype)

        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_gate_up, of_down = (
            t.new_empty(t.shape) if ctx.needs_input_grad[n] else None
            for n, t in ((3, gate_up), (4, down))
        )
        of_product = []
        for number, (own, x) in enumerate(zip(tokens, torch.split(product, counts), strict=True)):
            rows = grad.index_select(0, own)
            of_product.append(input_gradient(rows, down[number]))
            if of_down is not None:
                weight_gradient(rows, x, of_down[number])
        of_kept, of_shares = torch.autograd.grad(product, inputs, torch.cat(of_product))
        for number, (own, rows) in enumerate(
            zip(tokens, torch.split(of_kept, counts), strict=True)
        ):
            if ctx.needs_input_grad[0]:
                of_hidden.index_add_(0, own, input_gradient(rows, gate_up[number]).float())
            if of_gate_up is not None:
                weight_gradient(rows, hidden.index_select(0, own), of_gate_up[number])
        return of_hidden.to(hidden.dtype), None, of_shares, of_gate_up, of_down, None


def one_by_one(
    hidden: Tensor, choices: Tensor, shares: Tensor, gate_up: Any, down: Any, limit: float
) -> Tensor:
    # The backward pass of picking one expert would fill a gradient for all.
    gate_up, down = (each.unbind() if needs_gradients(each) else each for each in (gate_up, down))

    def run(number: int, rows: Tensor) -> Tensor:
        gate, up = fastest_linear(rows, gate_up[number]).chunk(2, -1)
        return fastest_linear(gated(gate, up, limit), down[number])

    return routed_sum(hidden, choices, shares, run, range(len(down)).__contains__).to(hidden.dtype)
