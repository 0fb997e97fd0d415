"""The slow 16-bit matmuls outside Linear layers: eager attention's, the routers' and the experts'.

torch's fused attention needs no help. It calls MKL, whose 16-bit matmul keeps up with fp32.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...ops.runtime.torch_private import grouped_mm
from ..patching.stand_in import StandIn
from .dense import MIN_ROWS, fastest_linear, is_slow


class Fp32Matmuls(StandIn):
    """Runs the module's own forward, and widens the matmuls that it calls on this thread."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.get("hidden_states")
        if torch.compiler.is_compiling() or not _gains(hidden):
            return self.stock(*args, **kwargs)
        with _Widening():
            return self.stock(*args, **kwargs)


def _gains(x: object) -> bool:
    if not isinstance(x, Tensor) or x.itemsize != 2 or x.is_nested:
        return False
    return x.shape[:-1].numel() >= MIN_ROWS and is_slow(x)


class _Widening(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = {name: value for name, value in (kwargs or {}).items() if value is not None}
        if func is torch.nn.functional.linear:
            return fastest_linear(*args, **given)
        if func is torch.matmul and not given and is_slow(*args) and _has_rows(args[0]):
            return (args[0].float() @ args[1].float()).to(args[0].dtype)
        if func is torch.bmm and not given and _is_batch_of_linears(*args):
            return torch.stack([fastest_linear(x, w.T) for x, w in zip(*args, strict=True)])
        if func is grouped_mm and list(given) == ["offs"] and _is_grouped(*args):
            return _grouped_matmul(args[0], args[1], given["offs"])
        return func(*args, **(kwargs or {}))


def _has_rows(x: Tensor) -> bool:
    return x.dim() > 1 and x.shape[-2] >= MIN_ROWS


def _is_batch_of_linears(x: Tensor, weights: Tensor) -> bool:
    """`batched_mm` experts have a matrix-vector product for each token, which torch does best."""
    is_batch = x.dim() == weights.dim() == 3 and len(x) == len(weights) > 0
    return is_batch and min(x.shape[1], weights.shape[2]) > 1 and is_slow(x, weights)


def _is_grouped(*operands: Tensor) -> bool:
    return [t.dim() for t in operands] == [2, 3] and is_slow(*operands)


def _grouped_matmul(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Cut and joined whole, since the backward pass of a slice fills all that it was cut from."""
    bounds = [0, *ends.tolist(), len(rows)]
    *groups, unused = rows.split_with_sizes([end - start for start, end in pairwise(bounds)])
    pairs = zip(groups, weights.unbind(), strict=True)
    products = [fastest_linear(group, weight.T) for group, weight in pairs if len(group)]
    return torch.cat([*products, unused.new_zeros(len(unused), weights.shape[2])])
