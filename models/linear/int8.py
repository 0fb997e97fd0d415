"""Linear layers and stacked experts whose weights are held in int8.

A module becomes one by changing its class, so its hooks and all references to it go on working.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import linear as kernels
from ...ops.linear.reference import ROTATED, rotate
from ...ops.runtime.pytorch import gradients
from ...ops.runtime.pytorch.registration import register
from ...ops.runtime.torch_private import own_parameters
from ..patching.derivatives import needs_gradients, needs_other_derivatives
from ..patching.pickles import PickledByKind
from ..patching.stand_in import remove_stand_in
from .dense import fastest_linear
from .experts import are_routes, routed_sum
from .gate import gated, silu_limit
from .int8_view import FloatView
from .joined import may_fuse


class Int8Weight(PickledByKind, nn.Module):
    """A matrix, or a stack of them, rotated in blocks of 64 columns and rounded row by row."""

    codes: Tensor  # int8 [..., out_features, in_features rounded up to 64]
    scales: Tensor  # float32 [..., out_features]
    #: That of the floats around it, which `to(dtype)` changes. It leaves codes and scales alone.
    dtype: torch.dtype
    #: transformers must not draw new values for it.
    _is_hf_initialized = True

    def __init__(self, weight: Tensor) -> None:
        nn.Module.__init__(self)
        self._hold(weight, _rounded(weight))

    def _hold(self, weight: Tensor, rounded: tuple[Tensor, Tensor]) -> None:
        (self.out_features, self.in_features), self.dtype = weight.shape[-2:], weight.dtype
        self.register_buffer("codes", rounded[0])
        self.register_buffer("scales", rounded[1])

    def multiply(self, x: Tensor, part: int | slice | None, bias: Tensor | None) -> Tensor:
        """By one matrix of a stack, by some rows, or by all. Gradients pass through the rounding
        of `x` unchanged, so they are those of a Linear that holds the rounded weight."""
        codes, scales = self.codes, self.scales
        if part is not None:
            codes, scales = codes[part], scales[part]
        if not codes.is_cpu:
            raise RuntimeError(f"int8 weights run only on the CPU, and these are on {codes.device}")
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x has shape {tuple(x.shape)}, expected {self.in_features} features")
        if needs_other_derivatives(x):
            raise RuntimeError(
                "int8 weights have only an ordinary backward pass, and none for forward mode, "
                "torch.func or an exported program: run under torch.no_grad()"
            )
        if torch.is_autocast_enabled("cpu"):
            x = x.to(torch.get_autocast_dtype("cpu"))
        multiply: Any = _StraightThrough.apply if gradients.wanted(x, bias) else kernels.linear
        output: Tensor = multiply(x, codes, scales, bias)
        return output

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        moved = fn(self.scales.new_empty(0, dtype=self.dtype))
        self.dtype = moved.dtype

        def without_casting(tensor: Tensor) -> Tensor:
            is_held = tensor is self.codes or tensor is self.scales
            is_cast = is_held and fn(tensor.new_empty(0)).dtype != tensor.dtype
            return tensor.to(moved.device) if is_cast else fn(tensor)

        return super()._apply(without_casting, recurse)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class Int8Linear(Int8Weight, nn.Linear):
    """It is an `nn.Linear` so that PEFT wraps it. With `n_groups`, it has that many diagonal
    blocks, and an axis for them before the features."""

    n_groups: int | None = None

    @classmethod
    def convert(cls, linear: Any, weight: Tensor | None = None) -> Any:
        """Make `linear` one, of its own weight or of the given [outputs, inputs]."""
        weight = linear.weight if weight is None else weight
        rounded = _rounded(weight)
        remove_stand_in(linear)
        del own_parameters(linear)["weight"]
        linear.__class__ = cls
        linear._hold(weight, rounded)
        return linear

    def forward(self, input: Tensor) -> Tensor:
        if self.n_groups is None:
            return self.multiply(input, None, self.bias)
        size = self.out_features // self.n_groups
        groups = zip(input.unbind(-2), range(0, self.out_features, size), strict=True)
        return torch.stack([self.multiply(x, slice(n, n + size), None) for x, n in groups], -2)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        _drop_sentinels(state_dict, prefix, "weight")
        super()._load_from_state_dict(state_dict, prefix, *others)

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.codes, self.scales, self.bias

    @property
    def weight(self) -> Tensor:
        """For code that asks its dtype, or multiplies by it without calling this module."""
        values = partial(_unrounded, self.codes, self.scales, self.in_features, self.dtype)
        if torch.compiler.is_compiling():
            return values()
        like = self.scales.new_empty((), dtype=self.dtype)
        return FloatView.of(like.expand(self.out_features, self.in_features), self, values)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        FloatView.assign(self, value)


class Int8Experts(PickledByKind, nn.Module):
    """transformers' stacked experts, with an `Int8Weight` in the place of each stack."""

    #: The class that it had. That knows how the experts gate, and all its attributes are kept.
    stock: Any
    num_experts: int
    has_gate: bool
    has_bias: bool
    act_fn: Callable[[Tensor], Tensor]
    gate_up_proj: Int8Weight
    down_proj: Int8Weight

    @classmethod
    def convert(cls, experts: Any, name: str, stack: Tensor) -> None:
        """Put the [experts, outputs, inputs] `stack` in the place of that parameter."""
        weight = Int8Weight(stack).train(experts.training)
        remove_stand_in(experts)
        del own_parameters(experts)[name]
        experts.add_module(name, weight)
        if not isinstance(experts, cls):
            experts.stock, experts.__class__ = type(experts), cls

    # Which experts run depends on the data.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routes, limit = (hidden_states, top_k_index, top_k_weights), silu_limit(self, self.stock)
        may_be_fused = limit is not None and may_fuse(hidden_states) and are_routes(*routes)
        if may_be_fused and not needs_gradients(top_k_weights):
            first, down = self.gate_up_proj, self.down_proj
            weights = *first.codes.chunk(2, 1), down.codes, *first.scales.chunk(2, 1), down.scales
            total = kernels.routed_experts(*routes, *weights, limit=limit)  # type: ignore[arg-type,misc]
        else:
            # The number after the last expert's stands for none.
            total = routed_sum(*routes, partial(self._run, limit), self.num_experts.__ne__)
        return total.to(hidden_states.dtype)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        _drop_sentinels(state_dict, prefix, *dict(self.named_children()))
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _run(self, limit: float | None, number: int, rows: Tensor) -> Tensor:
        if limit is not None:
            gate, up = self._project("gate_up_proj", number, rows).chunk(2, -1)
            rows = gated(gate, up, limit)
        elif self.has_gate:
            rows = self.stock._apply_gate(self, self._project("gate_up_proj", number, rows))
        else:
            rows = self.act_fn(self._project("up_proj", number, rows))
        return self._project("down_proj", number, rows)

    def _project(self, name: str, number: int, rows: Tensor) -> Tensor:
        stack: Int8Weight = getattr(self, name)
        bias = getattr(self, f"{name}_bias")[number] if self.has_bias else None
        return stack.multiply(rows, number, bias)


def _drop_sentinels(state_dict: dict[str, Tensor], prefix: str, *names: str) -> None:
    """A saved model has one number in a float weight's place, so that stock code refuses it."""
    for key in (prefix + name for name in names):
        if key in state_dict and state_dict[key].shape == (1,):
            del state_dict[key]


def _rounded(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales. They are ordinary tensors even in inference mode, as the weight was."""
    *rows, columns = weight.shape
    with torch.inference_mode(False), torch.no_grad():
        codes = weight.new_empty(*rows, columns + -columns % ROTATED, dtype=torch.int8)
        scales = weight.new_empty(rows, dtype=torch.float32)
        round_rows = kernels.round_rows if weight.is_cpu else kernels.reference.round_rows
        if not weight.is_meta:
            for part in range(len(weight)) if weight.dim() == 3 else [slice(None)]:
                codes[part], scales[part] = round_rows(weight[part])
    return codes, scales


def _unrounded(codes: Tensor, scales: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    # The rotation is its own inverse.
    return rotate(codes * scales[:, None])[:, :columns].to(dtype).contiguous()


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Any:
        ctx.columns = x.shape[-1]
        ctx.save_for_backward(codes, scales)
        # autograd lets nobody write to a view that was made in here.
        return kernels.linear(x, codes, scales, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (codes, scales), needed = ctx.saved_tensors, ctx.needs_input_grad
        # With `create_graph=True`, autograd has to see into it.
        multiply = _input_gradient if torch.is_grad_enabled() else _opaque_input_gradient
        of_x = multiply(grad, codes, scales, ctx.columns) if needed[0] else None
        of_bias = grad.reshape(-1, len(codes)).sum(0, dtype=torch.float32) if needed[3] else None
        return of_x, None, None, of_bias


def _input_gradient(grad: Tensor, codes: Tensor, scales: Tensor, columns: int) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return fastest_linear(grad, _unrounded(codes, scales, columns, grad.dtype).T).contiguous()


def _allocate_gradient(grad: Tensor, columns: int) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], columns)


# An operator, so that torch.compile keeps no float weight from the forward pass.
_opaque_input_gradient = register("_int8_input_gradient", _input_gradient, _allocate_gradient)
