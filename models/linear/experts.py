"""Routed experts that are held one by one, so that each can stay packed and live on one rank."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.runtime.torch_private import own_modules, own_parameters
from .packed import Format, PackedLinear, Shape

#: DeepSeek's names for an expert's gate, up and down projections.
MATRICES = ("w1", "w3", "w2")


class WholeExperts(nn.Module):
    """In the place of transformers' stacked experts. It leaves out the experts that it lacks.

    Each is a submodule under its number in the whole model, and is made on the meta device.
    """

    def __init__(
        self, stacked: Any, numbers: Iterable[int], format_of: Callable[[str], Format | None]
    ) -> None:
        """`format_of` takes a weight's name within this module."""
        super().__init__()
        self.num_experts, self.act_fn = stacked.num_experts, stacked.act_fn
        self.limit: float | None = getattr(stacked, "limit", None)
        shapes, dtype = matrix_shapes(stacked), stacked.down_proj.dtype
        for number in numbers:
            linears = {
                name: empty_linear(shape, format_of(f"{number}.{name}.weight"), dtype)
                for name, shape in shapes.items()
            }
            self.add_module(str(number), nn.ModuleDict(linears))

    def keep(self, numbers: range) -> None:
        for number in range(self.num_experts):
            if number not in numbers:
                own_modules(self).pop(str(number), None)

    def forward(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        output: Tensor = self.weighted_sum(hidden, choices, weights)
        return output.to(hidden.dtype)

    # Which experts run depends on the data.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def weighted_sum(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        return routed_sum(
            hidden, choices, weights, self._run, lambda n: str(n) in own_modules(self)
        )

    def _run(self, number: int, rows: Tensor) -> Any:
        expert: Any = own_modules(self)[str(number)]
        gate, up = expert.w1(rows), expert.w3(rows)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return expert.w2(self.act_fn(gate) * up)


def routed_sum(
    hidden: Tensor,
    choices: Tensor,
    weights: Tensor,
    run: Callable[[int, Tensor], Tensor],
    has_expert: Callable[[int], bool],
) -> Tensor:
    """[T, hidden] in fp32 or wider, from each token's [T, k] experts and their weights."""
    total = torch.zeros_like(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32))
    chosen, order = choices.flatten().sort(stable=True)
    numbers, counts = torch.unique_consecutive(chosen, return_counts=True)
    tokens, shares = order // choices.shape[1], weights.flatten()[order, None].to(total.dtype)
    end = 0
    for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
        own, end = slice(end, end + count), end + count
        if has_expert(number):
            output = run(number, hidden.index_select(0, tokens[own]))
            total.index_add_(0, tokens[own], output * shares[own])
    return total


def stacked_experts(model: nn.Module) -> dict[str, Any]:
    """transformers' own modules of experts, by name."""
    modules = model.named_modules()
    return {name: module for name, module in modules if "gate_up_proj" in own_parameters(module)}


def is_packed(stacked: Any, format_of: Callable[[str], Format | None]) -> bool:
    """Whether any of these experts is stored packed."""
    numbers = range(stacked.num_experts)
    return any(format_of(f"{number}.{name}.weight") for number in numbers for name in MATRICES)


def matrix_shapes(stacked: Any) -> dict[str, Shape]:
    _, hidden, width = stacked.down_proj.shape
    return dict(zip(MATRICES, ((width, hidden), (width, hidden), (hidden, width)), strict=True))


def empty_linear(shape: Shape, format: Format | None, dtype: torch.dtype) -> nn.Module:
    if format is not None and format.has_kernel():
        return PackedLinear(shape, format)
    return nn.Linear(shape[1], shape[0], bias=False, device="meta", dtype=dtype)
