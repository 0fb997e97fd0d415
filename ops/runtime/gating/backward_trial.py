"""Accuracy cases for the backward passes, against autograd through the definitions in float64."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import case
from .case import BF16, FP16, FP32, Case, Mismatch, Trial

#: The relative L2 error of each gradient.
TOLERANCE = {BF16: 2e-2, FP16: 3e-3, FP32: 1e-4}

Arguments = dict[str, Any]
Function = Callable[..., Any]


def gradients_of(
    function: Function, arguments: Arguments, weights: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Those of every float argument, where `weights` are those of the first results."""
    floats = (n for n, t in arguments.items() if torch.is_tensor(t) and t.is_floating_point())
    leaves = {name: arguments[name].detach().requires_grad_() for name in floats}
    with torch.enable_grad():
        results = function(**arguments | leaves)
        results = (results if isinstance(results, tuple) else [results])[: len(weights)]
        given = [weight.to(result) for weight, result in zip(weights, results, strict=True)]
        found = torch.autograd.grad(results, [*leaves.values()], given, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def gradient_trial(
    function: Function,
    definition: Function,
    arguments: Arguments,
    weights: Sequence[Tensor],
    layouts: dict[str, Callable[[Tensor, torch.device], Tensor]],
) -> Trial:
    """Rows past the last sequence hold NaN in `arguments`, and must get zeros."""
    wide = {
        name: t.double().nan_to_num() if torch.is_tensor(t) and t.is_floating_point() else t
        for name, t in arguments.items()
    }
    exact = gradients_of(definition, wide, weights)

    def trial(device: torch.device) -> float:
        given = case.on_device(arguments, device)
        given |= {name: place(arguments[name], device) for name, place in layouts.items()}
        shares = []
        for name, actual in gradients_of(function, given, weights).items():
            if actual.cpu()[arguments[name].isnan()].any():
                raise Mismatch(f"{name} has a gradient past the last sequence, expected zeros")
            error, size = (actual.cpu() - exact[name]).norm(), exact[name].norm()
            # What is stored in 16 bits is rounded so, whatever the activations are.
            tolerance = max(TOLERANCE[weights[0].dtype], TOLERANCE[actual.dtype])
            least = torch.finfo(actual.dtype).smallest_normal
            shares.append(error / (tolerance * size + least))
        return case.worst(*shares)

    return trial


def gradient_case(forward: Case, build: Callable[[], Trial]) -> Case:
    name, operator = f"gradients/{forward.name}", f"{forward.operator}_backward"
    return replace(forward, name=name, operator=operator, build=build)
