"""Which of transformers' or torch's classes a module is, whatever has been derived from that."""

import inspect
from collections.abc import Callable
from typing import Any

_DEFINING_PACKAGES = ("transformers.models.", "torch.nn.modules.linear")
#: transformers decorates its forwards with those of kernels.
_STOCK_PACKAGES = ("torch", "transformers", "kernels")


def stock_class(module: object) -> Any:
    """`fully_shard` and parametrizations give a module a subclass, which computes the same."""
    for cls in type(module).__mro__:
        if cls.__module__.startswith(_DEFINING_PACKAGES):
            return cls
    return type(module)


def class_name(module: object) -> str:
    name: str = stock_class(module).__name__
    return name


def stock_forward(module: object) -> Callable[..., Any] | None:
    """The forward of the module's class. None if another library has had a hand in that class."""
    cls, stock = type(module), stock_class(module)
    if cls is not stock and any(_overrides(each, stock) for each in cls.__mro__):
        return None
    forward: Any = cls.forward  # type: ignore[attr-defined]
    function = forward
    while function is not None:
        # `functools.wraps` copies `__module__`, but not the globals.
        package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
        if package not in _STOCK_PACKAGES:
            return None
        function = getattr(function, "__wrapped__", None)
    return forward  # type: ignore[no-any-return]


def is_same_forward(module: object, forward: Callable[..., Any] | None) -> bool:
    """Whether the module's class still has this forward. Each subclass of a layer wraps it anew."""
    if type(module).forward is forward:  # type: ignore[attr-defined]
        return True
    current = forward and stock_forward(module)
    return bool(forward and current and inspect.unwrap(current) is inspect.unwrap(forward))


def _overrides(cls: type, stock: type) -> bool:
    """Whether `cls` replaces a method that the forward of `stock` may call."""
    if cls in stock.__mro__:
        return False
    methods = (name for name in vars(cls) if name != "forward" and not name.startswith("__"))
    return any(inspect.isfunction(vars(stock).get(name)) for name in methods)
