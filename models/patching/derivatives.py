"""Which derivatives a call needs, and a backward pass for the kernels that have none."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from ...ops.runtime.pytorch import gradients
from ...ops.runtime.pytorch.checks import FLOATS, in_forward_mode


def needs_gradients(*tensors: Tensor) -> bool:
    return in_forward_mode() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))


def is_exporting() -> bool:
    return gradients.is_exporting() or (
        not torch.compiler.is_compiling() and torch._C._is_tracing()
    )


def needs_other_derivatives(*tensors: Tensor) -> bool:
    """Those of forward mode, torch.func or an exported program. The kernels serve none of them."""
    if is_exporting():
        return needs_gradients(*tensors)
    return in_forward_mode() or (
        torch.is_grad_enabled() and torch._C._are_functorch_transforms_active()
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
    """For kernels that have no backward pass."""
    # The compiler fuses plain torch itself, and with its neighbours.
    return (
        not torch.compiler.is_compiling()
        and all(is_plain_tensor(t) and t.is_cpu and t.dtype in FLOATS for t in tensors)
        and not needs_gradients(*tensors)
    )
