"""Asking about a tensor's values, which a compiler or an exporter does not have yet."""

import torch
from torch import Tensor
from transformers.utils import is_tracing

from .derivatives import is_exporting


def is_opaque(tensor: Tensor) -> bool:
    return bool(is_tracing(tensor) or tensor.is_meta)


def may_hold(condition: Tensor) -> bool:
    """Whether it holds anywhere, or nobody can tell yet."""
    return is_opaque(condition) or bool(condition.any())


def refuse_where(fault: Tensor, message: str) -> None:
    if is_opaque(fault):
        torch._assert_async(~fault.any(), message)
    elif fault.any():
        raise ValueError(message)


def is_compiling() -> bool:
    """Under `torch.compile` proper, whose graphs may have sizes that depend on values."""
    return torch.compiler.is_compiling() and not is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def may_break_graph() -> bool:
    """Whether `torch.compile` was called without `fullgraph=True`."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        return not InstructionTranslator.current_tx().one_graph
    except (ImportError, AttributeError):
        return False
