"""Several Linear layers on one input, which is then staged or rounded only once.

Joined or not, they give the same bits. So they are joined only where nobody would miss their calls,
and no gradient is wanted.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import linear as kernels
from ...ops.runtime.pytorch import gradients
from ..backends import runs_cpu_kernels
from ..patching.derivatives import is_exporting, suit_cpu_kernels
from ..patching.modules import is_hooked
from ..patching.stand_in import stand_in_of
from .dense import FastLinear, takes_kernel

#: A layer's weight, scale and bias, as `ops.linear` takes them.
Operands = tuple[Tensor, Tensor | None, Tensor | None]

#: A joined call is not replayed. With fewer rows, that costs more than joining saves.
_MIN_JOINED_ROWS = 64


def project(x: Tensor, *linears: nn.Module) -> tuple[Tensor, ...]:
    """`linear(x)` for each. Only neighbours are joined, since a hook between them may change x."""
    is_dense = isinstance(x, Tensor) and not x.is_nested
    if not (is_dense and x.shape[:-1].numel() >= _MIN_JOINED_ROWS and may_fuse(x)):
        return tuple([linear(x) for linear in linears])
    outputs: list[Tensor] = []
    while rest := linears[len(outputs) :]:
        run = _alike(x, rest[: kernels.MOST_JOINED])
        outputs += kernels.linears(x, *zip(*run, strict=True)) if len(run) > 1 else [rest[0](x)]
    return tuple(outputs)


def _alike(x: Tensor, linears: Sequence[nn.Module]) -> list[Operands]:
    """Those of the first layers, for as long as one call can take them."""
    run: list[Operands] = []
    for linear in linears:
        found = _operands(x, linear)
        if not found or (run and format_of(found) != format_of(run[0])):
            break
        run.append(found)
    return run


def project_gated(x: Tensor, gate: nn.Module, up: nn.Module) -> Tensor | None:
    """`silu(gate(x)) * up(x)`, or None if the layers have to be called."""
    if not may_fuse(x) or len(run := _alike(x, (gate, up))) < 2:
        return None
    first, second = run
    if first[0].shape != second[0].shape or first[2] is not None or second[2] is not None:
        return None
    if kernels.reference.is_int8(*first[:2]) and kernels.torch_multiplies_int8(
        x.shape[:-1].numel()
    ):
        return None
    return kernels.gated_linear(x, *first[:2], *second[:2])


def may_fuse(x: Tensor) -> bool:
    return (
        isinstance(x, Tensor)
        and suit_cpu_kernels(x)
        and runs_cpu_kernels(x)
        and x.dim() > 1
        and not (gradients.wanted(x) or is_exporting() or torch.is_autocast_enabled("cpu"))
    )


def format_of(operands: Operands) -> object:
    weight, scale, _ = operands
    return weight.dtype, None if scale is None else (scale.dtype, scale.dim())


def quantised_operands(linear: Any) -> Operands | None:
    """Those of an int8 or packed layer, if nothing has come between it and the kernel."""
    is_ours = "operands" in vars(type(linear)) and "forward" not in vars(linear)
    if not is_ours or is_hooked(linear) or linear.n_groups is not None:
        return None
    found: Operands = linear.operands()
    return found if found[0].is_cpu and not gradients.wanted(found[2]) else None


def _operands(x: Tensor, linear: Any) -> Operands | None:
    if type(linear) is not nn.Linear:
        found = quantised_operands(linear)
        return found if found and linear.in_features == x.shape[-1] else None
    stand_in, weight, bias = stand_in_of(linear), linear.weight, linear.bias
    is_in_place = isinstance(stand_in, FastLinear) and stand_in.is_active()
    is_direct = is_in_place and vars(linear).get("forward") is stand_in and not is_hooked(linear)
    if is_direct and not gradients.wanted(weight, bias) and takes_kernel(x, weight, bias):
        return weight, None, bias
    return None
