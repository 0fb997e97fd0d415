"""Gives every CP rank one process's gradients.

Each rank calls `backward` on the whole loss, so a rank's rows get the sum of `cp` equal gradients.
A weight's gradient is then the mean over the ranks. That is right too for a weight that every rank
applies to all the tokens, and averaging it once more, as DDP over all ranks does, changes nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from ....models.patching.stand_in import Forward, forward_attribute
from ....ops.runtime.torch_private import calls_in_progress
from ...collectives import refuse_second_derivative
from ...replica import Replica, naming_ranks
from ..family import Forwards

_AVERAGED = WeakIdKeyDictionary()


def average_gradients(module: nn.Module, replica: Replica) -> None:
    """From now on. The mean is taken before a gradient is added to `grad`, or DDP sees it."""
    for name, weight in module.named_parameters():
        if weight.requires_grad and weight not in _AVERAGED and not isinstance(weight, DTensor):
            _AVERAGED[weight] = weight.register_hook(partial(_mean, replica, name))  # type: ignore[no-untyped-call]


def averaged(embeddings: Tensor, replica: Replica) -> Tensor:
    """For an input, so that whatever made it gets its whole gradient."""
    if embeddings.requires_grad and torch.is_grad_enabled():
        embeddings = embeddings.view_as(embeddings)
        embeddings.register_hook(partial(_mean, replica, "inputs_embeds"))  # type: ignore[no-untyped-call]
    return embeddings


def watching_units(decoder: nn.Module, replica: Replica) -> Forwards:
    """`fully_shard` gives a module the weights that get gradients only while it is called."""

    def run(unit: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        average_gradients(unit, replica)
        return forward(*args, **kwargs)

    units = (m for m in decoder.modules() if isinstance(m, FSDPModule) and m is not decoder)
    return {unit: partial(run, unit, getattr(unit, forward_attribute(unit))) for unit in units}


def refuse_flat_parameters(model: nn.Module) -> None:
    """The first FSDP hides the weights in a buffer of its own."""
    modules = (*model.modules(), *(module for module, _ in calls_in_progress()))
    if any(isinstance(module, FullyShardedDataParallel) for module in modules):
        raise ValueError("a split model cannot train in FullyShardedDataParallel: use fully_shard")


def _mean(replica: Replica, name: str, gradient: Tensor) -> Tensor:
    if replica.cp.size() == 1:
        return gradient
    refuse_second_derivative()
    replica.require_same(f"the gradient of {name}, {tuple(gradient.shape)} {gradient.dtype}")
    share = (gradient / replica.cp.size()).contiguous()
    with naming_ranks(replica.cp):
        dist.all_reduce(share, group=replica.cp)
    return share


class CarriedMixers:
    """Goes through the layers in the place of their mask, with a forward for each mixer.

    Checkpointing keeps a layer's arguments, so it is split alike when the backward pass reruns it.
    """

    def __init__(self, forwards: Forwards) -> None:
        self.forwards = forwards
        for mixer in forwards:
            if not isinstance(vars(mixer).get(forward_attribute(mixer)), _Receiver):
                _Receiver(mixer, None).attach()


class _Receiver(Forward):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(mixers := kwargs.get("attention_mask"), CarriedMixers):
            return mixers.forwards[self.layer](*args, **kwargs)
        return self.stock(*args, **kwargs)
