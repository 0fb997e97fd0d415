"""Autograd rules. A call saves its inputs, and the backward pass recomputes what it can."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..torch_private import add_batch_dim, in_torch_func, is_batched, is_exporting, remove_batch_dim

_second_derivatives = ContextVar("second_derivatives", default=False)


@contextmanager
def second_derivatives() -> Iterator[None]:
    """Calls made inside take `create_graph=True`, and then go backward in plain torch."""
    token = _second_derivatives.set(True)
    try:
        yield
    finally:
        _second_derivatives.reset(token)


def wanted(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def like_each(names: Sequence[str], /, **arguments: Any) -> list[Tensor]:
    """Room for the gradients of these inputs. An operator cannot return None, so it skips those."""
    return [t.new_empty(t.shape) for name in names if (t := arguments[name]) is not None]


def filled(outputs: list[Tensor], computed: Sequence[Tensor | None]) -> list[Tensor]:
    """Round plain torch's gradients into the room that `like_each` made."""
    for output, gradient in zip(outputs, (t for t in computed if t is not None), strict=True):
        output.copy_(gradient)
    return outputs


def fields_of(
    names: Sequence[str], arguments: dict[str, Any], outputs: list[Tensor]
) -> dict[str, Tensor]:
    """That room under the C ABI's names."""
    present = (name for name in names if arguments[name] is not None)
    return {f"grad_{name}": output for name, output in zip(present, outputs, strict=True)}


def _for_each_direction(
    backward: Callable[..., Sequence[Tensor | None]], grads: Sequence[Tensor], **arguments: Any
) -> list[Tensor]:
    """`is_grads_batched` can neither loop over an operator that returns a list nor take views."""
    if torch.compiler.is_compiling() or not any(map(is_batched, grads)):
        return [t for t in backward(*grads, **arguments) if t is not None]
    count = len(remove_batch_dim(next(filter(is_batched, grads)), 1, 1, 0))
    directions = zip(*(remove_batch_dim(t, 1, count, 0) for t in grads), strict=True)
    found = zip(*(backward(*each, **arguments) for each in directions), strict=True)
    return [add_batch_dim(torch.stack(ts), 0, 1) for ts in found if ts[0] is not None]


def rule(
    name: str,
    inputs: Sequence[str],
    forward: Callable[..., Any],
    backward: Callable[..., Sequence[Tensor]],
    in_torch: Callable[..., Sequence[Tensor | None]],
    saved_results: tuple[str, ...] = (),
) -> Callable[..., Any]:
    """`forward`, which takes keywords, with gradients for those that are named in `inputs`.

    The other two take the gradients of its results by position, and then the same keywords.
    `backward` is a registered operator, and `in_torch` the same maths in a differentiable form.
    With `saved_results`, they also get the results under those names, and only the first has a
    gradient.
    """

    class Rule(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, names: Any, options: Any, twice: bool, *tensors: Any) -> Any:
            ctx.names, ctx.options, ctx.twice = names, options, twice
            results = forward(**dict(zip(names, tensors, strict=True)), **options)
            ctx.save_for_backward(*tensors, *(results if saved_results else ()))
            return results

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            saved = zip((*ctx.names, *saved_results), ctx.saved_tensors, strict=True)
            arguments = dict(saved) | ctx.options
            if torch.is_grad_enabled() and not ctx.twice:
                raise RuntimeError(f"{name} has no second derivative; expected create_graph=False")
            is_plain = torch.is_grad_enabled() or (
                not torch.compiler.is_compiling() and in_torch_func()
            )
            grads = grads[:1] if saved_results else grads
            results = _for_each_direction(in_torch if is_plain else backward, grads, **arguments)
            found = dict(zip((n for n in inputs if n in ctx.names), results, strict=True))
            return None, None, None, *(found.get(each) for each in ctx.names)

    Rule.__name__ = name

    def apply(**arguments: Any) -> Any:
        tensors = {n: value for n, value in arguments.items() if isinstance(value, Tensor)}
        options = {n: value for n, value in arguments.items() if n not in tensors}
        if is_exporting():
            raise ValueError(
                f"{name} loses its gradients in torch.export; expected torch.no_grad()"
            )
        if torch.compiler.is_compiling():
            # The compiler refuses a tensor that comes twice.
            values, twice = [t.view_as(t) for t in tensors.values()], False
        elif in_torch_func():
            raise ValueError(f"{name} does not run under torch.func; expected torch.autograd")
        else:
            values, twice = list(tensors.values()), _second_derivatives.get()
        return Rule.apply(tuple(tensors), options, twice, *values)

    return apply
