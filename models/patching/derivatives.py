"""Which derivatives a call needs, and a backward pass for the kernels that have none."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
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
    if is_exporting():
        return needs_gradients(*tensors)
    return in_forward_mode() or (torch.is_grad_enabled() and in_torch_func())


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
    # The compiler fuses plain torch itself, and with its neighbours.
    return (
        not torch.compiler.is_compiling()
        and all(is_plain_tensor(t) and t.is_cpu and t.dtype in FLOATS for t in tensors)
        and not needs_other_derivatives(*tensors)
    )


def with_plain_backward(kernel: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> Any:
    """`kernel(*args)`, with the gradients of `plain(*args)`, which runs in the backward pass."""
    if torch.is_grad_enabled() and any(isinstance(a, Tensor) and a.requires_grad for a in args):
        apply: Any = _PlainBackward.apply
        return apply(kernel, plain, *args)
    return kernel(*args)


class _PlainBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Callable[..., Any], plain: Callable[..., Any], *args: Any) -> Any:
        ctx.plain, ctx.others = plain, [None if isinstance(a, Tensor) else a for a in args]
        ctx.save_for_backward(*(a if isinstance(a, Tensor) else None for a in args))
        return kernel(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        is_recorded, needed = torch.is_grad_enabled(), ctx.needs_input_grad[2:]
        saved = zip(ctx.saved_tensors, ctx.others, strict=True)
        with torch.enable_grad(), torch.autocast(grads[0].device.type, enabled=False):
            # Views, so that an input gets nothing of what flows through another.
            args = [other if tensor is None else tensor.view_as(tensor) for tensor, other in saved]
            outputs = ctx.plain(*args)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        pairs = [pair for pair in zip(outputs, grads, strict=True) if pair[0].requires_grad]
        wanted = [arg for arg, is_needed in zip(args, needed, strict=True) if is_needed]
        outputs, grads = zip(*pairs, strict=True)
        found = iter(
            torch.autograd.grad(outputs, wanted, grads, create_graph=is_recorded, allow_unused=True)
        )
        return None, None, *(next(found) if is_needed else None for is_needed in needed)
