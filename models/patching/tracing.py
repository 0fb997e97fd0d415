"""Asking about a tensor's values, which a compiler or an exporter does not have yet."""

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from ...ops.runtime import torch_private
from .derivatives import is_exporting
from .fallbacks import tell_now


def is_opaque(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return True
    # transformers tries to import JAX each time, which would show in a decode step.
    if type(tensor) is Tensor and tensor.is_cpu:
        return bool(torch_private.is_tracing())
    return bool(is_tracing(tensor) or tensor.is_meta)


def may_hold(condition: Tensor) -> bool:
    """Whether it holds anywhere, or nobody can tell yet."""
    return is_opaque(condition) or bool(condition.any())


def refuse_where(fault: Tensor, message: str) -> None:
    if is_opaque(fault):
        torch_private.assert_async(~fault.any(), message)
    elif fault.any():
        raise ValueError(message)


def is_compiling() -> bool:
    """Under `torch.compile` proper, whose graphs may have sizes that depend on values."""
    return torch.compiler.is_compiling() and not is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def tell_while_tracing(message: str, strict: bool) -> None:
    tell_now(message, strict)
