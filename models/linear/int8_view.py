"""The `weight` of a layer that holds only int8 codes."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...ops.runtime.torch_private import tree_map_only, version_of, without_subclasses
from ..patching.derivatives import is_plain_tensor

#: These need no values.
_DESCRIBING = {"device", "dim", "dtype", "element_size", "grad", "is_cpu", "is_cuda", "is_meta"}
_DESCRIBING |= {"is_floating_point", "layout", "ndim", "numel", "requires_grad", "shape", "size"}


class FloatView(Tensor):
    """Its values are worked out for each operation that reads them. A write would be lost, as
    would PEFT's merge of an adapter, and so it raises."""

    _owner: object
    _values_of: Callable[[], Tensor]
    #: transformers must not draw new values for it.
    _is_hf_initialized = True

    @classmethod
    def of(cls, like: Tensor, owner: object, values: Callable[[], Tensor]) -> Tensor:
        view = like.as_subclass(cls)
        view._owner, view._values_of = owner, values
        return view

    @classmethod
    def assign(cls, owner: object, value: object) -> None:
        """PEFT gives a layer its own weight back when it unloads an adapter."""
        if not isinstance(value, cls) or value._owner is not owner:
            _refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        action = func.__name__
        name = func.__self__.__name__ if action in ("__get__", "__set__") else action
        if name in _DESCRIBING:
            with without_subclasses():
                return func(*args, **(kwargs or {}))
        if action == "__set__":
            _refuse()
        if name in ("data", "detach"):
            return args[0]
        made: list[tuple[Tensor, int]] = []

        def work_out(view: FloatView) -> Tensor:
            # A tensor of inference mode does not count writes.
            with torch.inference_mode(False):
                values = view._values_of()
            made.append((values, version_of(values)))
            return values

        args, kwargs = tree_map_only(cls, work_out, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if any(version_of(values) != version for values, version in made):
            _refuse()

        def guarded(part: Tensor) -> Tensor:
            """A write to a slice of the values would be lost too."""
            memory = is_plain_tensor(part) and part.untyped_storage()
            is_view = any(memory is values.untyped_storage() for values, _ in made)
            return cls.of(part, None, lambda: part) if is_view else part

        return tree_map_only(Tensor, guarded, result)


def _refuse() -> NoReturn:
    raise RuntimeError(
        "int8 weights cannot be changed: change the float model, or merge the adapter into it, "
        "and then call prefillkit.quantize"
    )
