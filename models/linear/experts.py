"""Routed experts that are held one by one, so that each can stay packed and live on one rank."""

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ...ops.linear import listed_experts
from ...ops.runtime.torch_private import own_modules, own_parameters
from ..backends import runs_cpu_kernels
from ..patching.derivatives import needs_gradients, suit_cpu_kernels, suit_kernels
from ..patching.modules import is_hooked
from . import joined
from .gate import gated, is_plain_silu
from .packed import Format, PackedLinear, Shape, as_under_autocast
from .stacks import Experts, Stacks, span_of

#: DeepSeek's names for an expert's gate, up and down projections.
MATRICES = ("w1", "w3", "w2")
#: With what they were made of. Kept here, they stay out of copies and pickles.
_STACKS = weakref.WeakKeyDictionary[nn.Module, tuple[object, Stacks | None]]()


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
        held = own_modules(self)
        if not runs_cpu_kernels(hidden) and (stacks := self._stacks(hidden, weights)) is not None:
            total = stacks.weighted_sum(as_under_autocast(hidden), choices, weights, self._limit())
            if total is not None:
                return total
        may_fuse = joined.may_fuse(hidden) and are_routes(hidden, choices, weights)
        if may_fuse and is_plain_silu(self.act_fn) and not needs_gradients(weights):
            numbers, places = choices.unique(return_inverse=True)  # type: ignore[no-untyped-call]
            chosen = [held.get(str(number)) for number in numbers.tolist()]
            if (found := _operands([each for each in chosen if each is not None])) is not None:
                is_held = torch.tensor([each is not None for each in chosen])
                places = (is_held.cumsum(0) - 1).where(is_held, -1)[places]
                return listed_experts(hidden, places, weights, *found, self._limit())
        return routed_sum(hidden, choices, weights, self._run, lambda n: str(n) in held)

    def _stacks(self, hidden: Tensor, weights: Tensor) -> Stacks | None:
        """None if the experts have to be called."""
        is_usual = suit_kernels(hidden, weights) and not needs_gradients(hidden, weights)
        if not (is_usual and is_plain_silu(self.act_fn)):
            return None
        if _STACKS.get(self, [None])[0] != self._stamp():
            experts = self.stackable()
            stacks = Stacks.of(experts) if experts else None
            _STACKS[self] = self._stamp(), stacks
        return _STACKS[self][1]

    def _stamp(self) -> object:
        """It changes with any hook that is added anywhere, and with any matrix."""
        held = [list(own_modules(each).values()) for each in own_modules(self).values()]
        return PackedLinear.changes, RemovableHandle.next_id, held

    def stackable(self) -> Experts:
        """All that are held, if they are packed alike and nobody would miss their calls."""
        held = ((name, each) for name, each in own_modules(self).items() if name.isdigit())
        experts = {int(name): [each[matrix] for matrix in MATRICES] for name, each in held}
        layers = [layer for each in experts.values() for layer in each]
        is_plain = all(
            type(each) is PackedLinear
            and not ("forward" in vars(each) or is_hooked(each))
            and each.bias is None
            for each in layers
        )
        is_alike = is_plain and len({(each.format, each.codes.device) for each in layers}) == 1
        return experts if is_alike and list(span_of(experts)) == list(experts) else {}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # They would keep the memory that the experts are leaving.
        _STACKS.pop(self, None)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _limit(self) -> float:
        return math.inf if self.limit is None else float(self.limit)

    def _run(self, number: int, rows: Tensor) -> Any:
        expert: Any = own_modules(self)[str(number)]
        gate, up, limit = expert.w1(rows), expert.w3(rows), self._limit()
        if is_plain_silu(self.act_fn) and suit_cpu_kernels(gate, up) and runs_cpu_kernels(gate):
            return expert.w2(gated(gate, up, limit))
        return expert.w2(self.act_fn(gate.clamp(max=limit)) * up.clamp(-limit, limit))


def _operands(experts: list[Any]) -> tuple[list[Tensor], list[Tensor | None]] | None:
    """Their weights and scales, if one kernel call can stand for all their layers."""
    found = [joined.quantised_operands(expert[name]) for expert in experts for name in MATRICES]
    plain = [each for each in found if each is not None and each[2] is None]
    if len(plain) < len(found) or len(set(map(joined.format_of, plain))) != 1:
        return None
    return [each[0] for each in plain], [each[1] for each in plain]


def are_routes(hidden: Tensor, choices: Tensor, shares: Tensor) -> bool:
    """Whether the kernels take these tokens, and their choices and shares."""
    return (
        suit_cpu_kernels(hidden, shares)
        and choices.is_cpu
        and choices.dtype in (torch.int32, torch.int64)
        and hidden.dim() == choices.dim() == 2
        and choices.shape == shares.shape
        and len(choices) == len(hidden)
    )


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
    sizes = counts.tolist()
    own_tokens, own_shares = torch.split(tokens, sizes), torch.split(shares, sizes)
    # The backward pass of gathering for one expert would fill a gradient for every token.
    rows = torch.split(hidden.index_select(0, tokens), sizes) if needs_gradients(hidden) else None
    for place, number in enumerate(numbers.tolist()):
        if has_expert(number):
            own = own_tokens[place]
            output = run(number, hidden.index_select(0, own) if rows is None else rows[place])
            total.index_add_(0, own, output * own_shares[place])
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
