"""Questions that are answered while torch.compile traces, and leave nothing in its graph."""

from collections.abc import Callable

import torch

from ...ops.runtime import torch_private


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def may_break_graph() -> bool:
    return torch_private.may_break_graph()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def answer(question: Callable[..., bool], *constants: object) -> bool:
    return question(*constants)
