"""Which derivatives a call needs, and a backward pass for the kernels that have none."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.runtime.pytorch import gradients
from ...ops.runtime.pytorch.checks import FLOATS
from ...ops.runtime.torch_private import in_forward_mode, in_torch_func, is_tracing
from ...ops.runtime.torch_private import is_exporting as is_in_export


def needs_gradients(*tensors: Tensor) -> bool:
    return in_forward_mode() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))


def is_exporting() -> bool:
    return is_in_export() or (not torch.compiler.is_compiling() and is_tracing())


def needs_other_derivatives(*tensors: Tensor) -> bool:
    """Those of forward mode, torch.func or an exported program. The kernels serve none of them."""
    if in_forward_mode():
        return True
    return torch.is_grad_enabled() and (
        needs_gradients(*tensors) if is_exporting() else in_torch_func()
    )


def differentiable_twice() -> AbstractContextManager[None]:
    """The stock code takes `create_graph=True`, which no forward can foresee."""
    is_recorded = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return gradients.second_derivatives() if is_recorded else nullcontext()


def is_plain_tensor(tensor: Tensor) -> bool:
    # Quantised and sharded tensors are subclasses, with kernels of their own.
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not tensor.is_nested


def suit_cpu_kernels(*tensors: Tensor) -> bool:
    """The answer is the same with gradients on and off, and so are then a model's values."""
    return all(t.is_cpu for t in tensors) and suit_kernels(*tensors)


def suit_kernels(*tensors: Tensor) -> bool:
    # The compiler fuses plain torch itself, and with its neighbours.
    return (
        not torch.compiler.is_compiling()
        and all(is_plain_tensor(t) and t.dtype in FLOATS for t in tensors)
        and not needs_other_derivatives(*tensors)
    )


def with_plain_backward(
    kernel: Callable[..., Any], backward: Callable[..., Any], *args: Any
) -> Any:
    """`kernel(*args)`. It saves only those, and `backward(*grads, *args)` gives gradients."""
    if torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in args):
        apply: Any = _PlainBackward.apply
        return apply(kernel, backward, *args)
    return kernel(*args)


def by_autograd(plain: Callable[..., Tensor], grad: Tensor, *args: Any) -> list[Tensor | None]:
    """A backward pass that runs `plain(*args)` again."""
    is_recorded = torch.is_grad_enabled()
    needed = [isinstance(arg, Tensor) and arg.requires_grad for arg in args]
    with torch.enable_grad():
        # Views, so that an input gets nothing of what flows through another.
        inputs = [arg.view_as(arg) if need else arg for arg, need in zip(args, needed, strict=True)]
        output = plain(*inputs)
    wanted = list(compress(inputs, needed))
    found = iter(torch.autograd.grad(output, wanted, grad, create_graph=is_recorded))
    return [next(found) if need else None for need in needed]


class _PlainBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Any], backward: Any, *args: Any) -> Any:
        ctx.rule, ctx.others = backward, [None if isinstance(a, Tensor) else a for a in args]
        ctx.save_for_backward(*(a if isinstance(a, Tensor) else None for a in args))
        return kernel(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved = zip(ctx.saved_tensors, ctx.others, strict=True)
        args = [other if tensor is None else tensor for tensor, other in saved]
        with torch.autocast(grads[0].device.type, enabled=False):
            found = ctx.rule(*grads, *args)
        return None, None, *found, *[None] * (len(args) - len(found))
