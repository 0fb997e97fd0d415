"""Whether a split operator has a backward pass, on which all of its ranks must agree."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ..ops.runtime.pytorch.gradients import wanted
from .collectives import all_gather
from .host_and_device import message_device
from .plan import PrefillPlan, checked_group


def shared_by_operators(initial_state: object) -> dict[str, object]:
    """What decides which exchanges an operator makes, besides its plan."""
    shape = tuple(initial_state.shape) if isinstance(initial_state, Tensor) else None
    return {"grad mode": torch.is_grad_enabled(), "initial_state": shape}


def any_rank_needs_gradients(
    inputs: Iterable[object], plan: PrefillPlan, group: ProcessGroup | None
) -> bool:
    """A rank whose own inputs need none still passes on the gradients of the others' inputs."""
    if not torch.is_grad_enabled():
        return False
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    mine = wanted(*tensors)
    if len(plan.rows_per_rank) == 1:
        return mine
    group = checked_group(plan, group)
    vote = torch.full(
        (1,), mine, dtype=torch.uint8, device=message_device(tensors[0].device, group)
    )
    votes = all_gather(vote, group)
    # On a group without the host, reading the votes would wait for the device.
    return mine or bool(torch.cat(votes).any())


NOT_FOR_TRAINING = (
    "this parallelized model is for inference and has no backward pass: run it under "
    "torch.no_grad(), or to train it, call parallelize(model, mesh, train=True)"
)


def refuse_gradients(*tensors: Tensor) -> None:
    """For a split prefill that writes caches in place."""
    if wanted(*tensors):
        raise RuntimeError(f"an input or a weight requires grad, but {NOT_FOR_TRAINING}")


class RefusedBackward(torch.autograd.Function):
    """Gives a frozen model's result a backward pass that says why there is none."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, anchor: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(NOT_FOR_TRAINING)
