"""Replacing the forward of one module, in a way that its hooks, copies and pickles survive.

Only a forward that torch or transformers wrote is replaced. Another library's may compute anything.
"""

import inspect
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module

from ..ops.runtime.pytorch import gradients
from ..ops.runtime.pytorch.checks import FLOATS, in_forward_mode

#: The attribute under which a module keeps its stand-in, whatever later happens to `forward`.
_OWN = "_prefillkit_forward"
#: The method with which `nn.DataParallel` copies a module, and with it the module's attributes.
_REPLICATE = "_replicate_for_data_parallel"
#: transformers decorates its forwards with those of kernels.
_STOCK_PACKAGES = ("torch", "transformers", "kernels")


class Outermost:
    """A forward of ours that stays outside any stand-in, whichever of the two came first."""

    previous: Callable[..., Any]


class StandIn:
    """Subclasses define `run`. Unlike a closure, an object is copied with its model.

    Pickled models name the subclasses, and hold their `layer` and `previous`.
    """

    __name__ = "forward"

    def __init__(self, layer: Any, previous: Callable[..., Any] | None) -> None:
        self.layer, self.previous = layer, previous
        #: The class's forward, which `run` equals. With None, every call goes to the stock code.
        self.replaced = _original_forward(type(layer)) if _is_bound(previous, layer) else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Another library may have changed the module's class, or that class's forward, since.
        if type(self.layer).forward is self.replaced:
            return self.run(*args, **kwargs)
        return self.stock(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.layer).forward(self.layer, *args, **kwargs)

    @classmethod
    def install(cls, layer: nn.Module) -> bool:
        """Whether the layer now runs a stand-in. One with another library's forward does not."""
        name = forward_attribute(layer)
        holder = vars(layer)
        if isinstance(outer := holder.get(name), Outermost):
            holder, name = vars(outer), "previous"
        current = holder.get(name)
        stand_in = cls(layer, current.previous if isinstance(current, cls) else current)
        if stand_in.replaced is not None:
            holder[name] = vars(layer)[_OWN] = stand_in
            vars(layer)[_REPLICATE] = stand_in.replicate
        return stand_in.replaced is not None

    def replicate(self) -> nn.Module:
        """A replica must run on its own weights, and free them without the cycle collector."""
        replica: nn.Module = getattr(type(self.layer), _REPLICATE)(self.layer)
        state = vars(replica)
        del state[_OWN], state[_REPLICATE]
        if state.get("forward") is self:
            state["forward"] = partial(_run_replica, type(self), weakref.ref(replica))
        return replica

    # Quantisers take a forward apart as the bound method that it was.
    @property
    def __func__(self) -> Callable[..., Any]:
        return _forward

    @property
    def __self__(self) -> Any:
        return self.layer

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(type(self.layer).forward, self.layer))

    def __getstate__(self) -> dict[str, Any]:
        return {"layer": self.layer, "previous": self.previous, "on": self.replaced is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        StandIn.__init__(self, state["layer"], state["previous"])
        if not state.get("on", True):
            self.replaced = None


def _forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if (stand_in := vars(self).get(_OWN)) is not None:
        return stand_in(*args, **kwargs)
    return type(self).forward(self, *args, **kwargs)


def _run_replica(
    kind: type[StandIn], replica: Callable[[], Any], /, *args: Any, **kwargs: Any
) -> Any:
    return kind(replica(), None)(*args, **kwargs)


def remove_stand_in(layer: nn.Module) -> None:
    name = forward_attribute(layer)
    vars(layer).pop(_REPLICATE, None)
    if (own := vars(layer).pop(_OWN, None)) is not None:
        # A wrapper that was put around it since stays, and goes on calling it.
        own.replaced = None
    if isinstance(stand_in := vars(layer).get(name), StandIn):
        if stand_in.previous is None and name == "forward":
            del layer.forward
        else:
            setattr(layer, name, stand_in.previous or MethodType(type(layer).forward, layer))


def lost_stand_in(layer: nn.Module) -> bool:
    """`kernelize` resets the forward of each module for which it has no kernel."""
    state = vars(layer)
    return _OWN in state and _is_bound(state.get(forward_attribute(layer)), layer)


def restore_stand_in(layer: nn.Module) -> None:
    if lost_stand_in(layer):
        vars(layer)[forward_attribute(layer)] = vars(layer)[_OWN]


def has_stock_forward(layer: nn.Module) -> bool:
    """Whether the module computes what its class does, with or without a stand-in."""
    forward = vars(layer).get(forward_attribute(layer))
    return _is_bound(forward.previous if isinstance(forward, StandIn) else forward, layer)


def has_stand_in(layer: nn.Module) -> bool:
    return _OWN in vars(layer)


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


def is_hooked(layer: nn.Module) -> bool:
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or module._global_forward_hooks
        or module._global_forward_pre_hooks
    ) or (
        torch.is_grad_enabled()
        and bool(
            layer._backward_hooks
            or layer._backward_pre_hooks
            or module._global_backward_hooks
            or module._global_backward_pre_hooks
        )
    )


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


def can_skip(layer: nn.Module, class_name: str) -> bool:
    """Whether a kernel may do this module's work without calling it, and nobody would miss that."""
    return (
        type(layer).__name__ == class_name
        # accelerate's wrapper brings in offloaded weights when the module is called.
        and forward_attribute(layer) == "forward"
        and is_stock(layer)
        and not is_hooked(layer)
    )


def is_stock(layer: nn.Module, forward: Any = None) -> bool:
    """Whether the module's forward is transformers' or torch's own, or `patch`'s in its place."""
    forward = forward or vars(layer).get(forward_attribute(layer))
    forward = forward.previous if isinstance(forward, StandIn) else forward
    return StandIn(layer, forward).replaced is not None


def _is_bound(forward: object, layer: nn.Module) -> bool:
    """Whether this forward of an instance, or the lack of one, leads to that of its class."""
    return forward is None or (
        isinstance(forward, MethodType)
        and forward.__func__ is type(layer).forward
        and forward.__self__ is layer
    )


def _original_forward(cls: type[nn.Module]) -> Callable[..., Any] | None:
    """None if another library has replaced or wrapped it, or the class is a checkpoint's own."""
    function: Any = cls.forward
    while function is not None:
        # `functools.wraps` copies `__module__`, but not the globals.
        package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
        if package not in _STOCK_PACKAGES:
            return None
        function = getattr(function, "__wrapped__", None)
    return cls.forward


def forward_attribute(layer: nn.Module) -> str:
    # With a device map, accelerate's wrapper stays outermost and calls this attribute.
    return "_old_forward" if "_old_forward" in vars(layer) else "forward"
