"""Copies of a dynamic cache, whatever kinds of layer it has."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...ops.runtime.torch_private import tree_map_only


def holds_every_key(layer: Any) -> bool:
    """Such a layer appends to its keys and values, and never changes those that it has."""
    return hasattr(layer, "keys") and not layer.is_sliding


def fork(cache: Any, keys: Callable[[Tensor], Tensor] = lambda shared: shared) -> Any:
    """A cache that goes its own way. `keys` makes its keys and values, where a layer holds all."""
    twin = copy.copy(cache)
    twin.layers = list(map(copy.copy, cache.layers))
    for layer in twin.layers:
        for name, value in vars(layer).items():
            is_key = name in ("keys", "values") and holds_every_key(layer)
            vars(layer)[name] = tree_map_only(Tensor, keys if is_key else Tensor.clone, value)
    return twin
