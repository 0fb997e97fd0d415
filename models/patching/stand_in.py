"""Replacing the forward of one module, in a way that its hooks, copies and pickles survive.

A module's forwards form a chain, each of which calls the previous one. `patch`'s is innermost.
"""

import inspect
import weakref
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

from torch import nn

from .classes import is_same_forward, stock_class, stock_forward
from .fallbacks import Fallbacks
from .pickles import kind_of, restore_forward

#: The attribute under which a module keeps its stand-in, whatever later happens to `forward`.
_OWN = "_prefillkit_forward"
_UNPATCHED = weakref.WeakKeyDictionary[nn.Module, Fallbacks]()


class Forward:
    """A forward of ours. Unlike a closure it is copied with its model, and unlike a hook it also
    runs when `forward` is called directly, as PEFT does."""

    __name__ = "forward"

    def __init__(self, layer: Any, previous: Callable[..., Any] | None) -> None:
        self.layer, self.previous = layer, previous

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def stock(self, /, *args: Any, **kwargs: Any) -> Any:
        """What the module would run without this forward."""
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.layer).forward(self.layer, *args, **kwargs)

    def attach(self) -> None:
        """Go outside whatever forward the module has."""
        name = forward_attribute(self.layer)
        self.previous, vars(self.layer)[name] = vars(self.layer).get(name), self

    def detach(self) -> None:
        """Leave the chain. Another library's wrapper cannot be opened, and goes on calling this."""
        holder, name = _find(self.layer, lambda forward: forward is self)
        if holder.get(name) is not self:
            return
        if self.previous is None and name == "forward":
            del holder[name]
        elif self.previous is None and name != "previous":
            holder[name] = MethodType(type(self.layer).forward, self.layer)
        else:
            holder[name] = self.previous

    @property
    def __code__(self) -> Any:
        """`torch.export` names its program after this."""
        return type(self.layer).forward.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(type(self.layer).forward, self.layer))


class StandIn(Forward):
    """One of `patch`'s. Subclasses define `run`, and have a kind in pickles.py.

    It replaces only a forward that torch or transformers wrote. Another's may compute anything.
    """

    #: What runs more slowly without this stand-in. With None, its loss is not worth a warning.
    slower: str | None = None
    #: Other methods of the module that it replaces -> its own.
    methods: tuple[tuple[str, str], ...] = (("_replicate_for_data_parallel", "replicate"),)

    def __init__(
        self, layer: Any, previous: Callable[..., Any] | None, fallbacks: Fallbacks | None = None
    ) -> None:
        super().__init__(layer, previous)
        self.fallbacks = fallbacks or Fallbacks()
        #: The class's forward, which `run` equals. With None, every call goes to the stock code.
        self.replaced = stock_forward(layer) if leads_to_class(previous, layer) else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_active():
            return self.run(*args, **kwargs)
        if self.replaced is not None and self.slower:
            self.fall_back("another library's forward")
        return self.stock(*args, **kwargs)

    def is_active(self) -> bool:
        """Another library may have changed the module's class, or that class's forward, since."""
        return is_same_forward(self.layer, self.replaced)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def fall_back(self, reason: str) -> None:
        self.fallbacks.tell(f"prefillkit runs transformers' {self.slower} because of {reason}")

    @classmethod
    def install(cls, layer: nn.Module, fallbacks: Fallbacks | None = None) -> None:
        """Unless the layer has another library's forward."""
        holder, name = _find(layer)
        stand_in = cls(layer, inner_forward(layer), fallbacks)
        if stand_in.replaced is not None:
            holder[name] = vars(layer)[_OWN] = stand_in
            for theirs, ours in cls.methods:
                if isinstance(getattr(vars(layer).get(theirs), "__self__", stand_in), StandIn):
                    vars(layer)[theirs] = getattr(stand_in, ours)

    def replicate(self) -> nn.Module:
        """`nn.DataParallel` copies a module's attributes. A replica must run on its own weights,
        and free them without the cycle collector."""
        replica: nn.Module = type(self.layer)._replicate_for_data_parallel(self.layer)
        _forget(replica)
        if vars(replica).get("forward") is self:
            run = partial(_run_replica, type(self), weakref.ref(replica), self.fallbacks)
            vars(replica)["forward"] = run
        return replica

    # Quantisers and accelerate take a forward apart as the bound method that it was.
    @property
    def __func__(self) -> Callable[..., Any]:
        return _unbound(type(self.layer).forward)

    @property
    def __self__(self) -> Any:
        return self.layer

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"layer": self.layer, "previous": self.previous, "on": self.replaced is not None}
        state |= {"strict": self.fallbacks.strict, "told": self.fallbacks.told}
        return restore_forward, (kind_of(self),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        fallbacks = Fallbacks(state.get("strict", False), state.get("told", set()))
        StandIn.__init__(self, state["layer"], state["previous"], fallbacks)
        if not state.get("on", True):
            self.replaced = None


def forward_attribute(layer: nn.Module) -> str:
    # With a device map, accelerate's wrapper stays outermost and calls this attribute.
    return "_old_forward" if "_old_forward" in vars(layer) else "forward"


def stand_in_of(layer: nn.Module) -> Any:
    """None if the module is not patched."""
    return vars(layer).get(_OWN)


def fallbacks_of(layer: nn.Module) -> Fallbacks:
    """A parallelized model need not be patched."""
    if (stand_in := stand_in_of(layer)) is not None:
        return stand_in.fallbacks  # type: ignore[no-any-return]
    return _UNPATCHED.setdefault(layer, Fallbacks())


def inner_forward(layer: nn.Module) -> Any:
    """The forward that the module has of its own, inside all of ours. None if it has none."""
    holder, name = _find(layer, lambda forward: False)
    return holder.get(name)


def leads_to_class(forward: object, layer: nn.Module) -> bool:
    """Whether this forward of an instance, or the lack of one, leads to that of its class."""
    return forward is None or (
        isinstance(forward, MethodType)
        and forward.__self__ is layer
        and forward.__func__ in (type(layer).forward, stock_class(layer).forward)
        and is_same_forward(layer, forward.__func__)
    )


def is_in_place(layer: nn.Module) -> bool:
    """Whether calling the module runs its stand-in, with nothing of another library's between."""
    holder, name = _find(layer)
    return isinstance(forward := holder.get(name), StandIn) and forward.is_active()


def remove_stand_in(layer: nn.Module) -> None:
    holder, name = _find(layer)
    for stand_in in (holder.get(name), stand_in_of(layer)):
        if isinstance(stand_in, StandIn):
            stand_in.detach()
            stand_in.replaced = None
    _forget(layer)


def lost_stand_in(layer: nn.Module) -> bool:
    """`kernelize` resets the forward of each module for which it has no kernel."""
    holder, name = _find(layer)
    return stand_in_of(layer) is not None and leads_to_class(holder.get(name), layer)


def restore_stand_in(layer: nn.Module) -> None:
    if lost_stand_in(layer):
        holder, name = _find(layer)
        holder[name] = stand_in_of(layer)


def _find(
    layer: nn.Module, stops: Callable[[Forward], bool] = lambda each: isinstance(each, StandIn)
) -> tuple[dict[str, Any], str]:
    """The place in the chain of the first forward that `stops`, or else of the chain's end."""
    holder, name = vars(layer), forward_attribute(layer)
    while isinstance(forward := holder.get(name), Forward) and not stops(forward):
        holder, name = vars(forward), "previous"
    return holder, name


def _forget(layer: nn.Module) -> None:
    if (own := vars(layer).pop(_OWN, None)) is not None:
        for theirs, _ in own.methods:
            if getattr(vars(layer).get(theirs), "__self__", None) is own:
                del vars(layer)[theirs]


@cache
def _unbound(stock: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (stand_in := stand_in_of(self)) is not None:
            return stand_in(*args, **kwargs)
        return type(self).forward(self, *args, **kwargs)

    # `generate` and `Trainer` choose their arguments by it.
    forward.__signature__ = inspect.signature(stock)  # type: ignore[attr-defined]
    return forward


def _run_replica(
    kind: type[StandIn],
    replica: Callable[[], Any],
    fallbacks: Fallbacks,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return kind(replica(), None, fallbacks)(*args, **kwargs)
