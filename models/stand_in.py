"""Replacing the forward of one module, in a way that its hooks, copies and pickles survive."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module

from ..ops.runtime.checks import in_forward_mode


class StandIn:
    """Subclasses define `__call__`. Unlike a closure, an object is copied with its model."""

    def __init__(self, layer: Any, previous: Callable[..., Tensor] | None) -> None:
        self.layer, self.previous = layer, previous

    def stock(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        output: Tensor = type(self.layer).forward(self.layer, *args, **kwargs)
        return output

    @classmethod
    def install(cls, layer: nn.Module) -> None:
        name = _forward_attribute(layer)
        if not isinstance(previous := vars(layer).get(name), cls):
            setattr(layer, name, cls(layer, previous))


def remove_stand_in(layer: nn.Module) -> None:
    name = _forward_attribute(layer)
    if isinstance(stand_in := vars(layer).get(name), StandIn):
        if stand_in.previous is None and name == "forward":
            del layer.forward
        else:
            setattr(layer, name, stand_in.previous or MethodType(type(layer).forward, layer))


def has_stock_forward(layer: nn.Module) -> bool:
    forward = getattr(layer, _forward_attribute(layer))
    return getattr(forward, "__func__", None) is type(layer).forward


def needs_gradients(*tensors: Tensor) -> bool:
    return in_forward_mode() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))


def is_hooked(layer: nn.Module) -> bool:
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or module._global_forward_hooks
        or module._global_forward_pre_hooks
    )


def is_plain_cpu_tensor(tensor: Tensor) -> bool:
    # Quantised and sharded tensors are subclasses, with kernels of their own.
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and tensor.is_cpu and not tensor.is_nested


def _forward_attribute(layer: nn.Module) -> str:
    # With a device map, accelerate's wrapper stays outermost and calls this attribute.
    return "_old_forward" if hasattr(layer, "_hf_hook") else "forward"
