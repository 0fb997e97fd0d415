"""Writing through a view under torch.compile.

torch rebuilds such a view from its base and its offset in storage, and gets that wrong when the
offset is symbolic or the base has one of its own: the kernel then writes another layer's pool. So
in a graph, an operator that writes is given the base, and the view's place relative to it.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ..torch_private import FunctionalTensorMode, get_base

Written = Tensor | list[Tensor] | None
#: In place of a rank, which is otherwise followed by the shape, the strides and the offset.
_NOT_A_VIEW = -1


def pass_bases(
    operator: Any, names: Sequence[str], writes: Sequence[str], library: torch.library.Library
) -> None:
    """`operator` takes `names`, and then the geometry that `rebuild_views` reads."""

    def functionalize(mode: Any, _: Any, types: Any, values: Any, keywords: Any) -> Any:
        if len(values) == len(names):
            geometry: list[int | torch.SymInt] = []

            def base_of(view: Tensor) -> Tensor:
                base: Tensor | None = get_base(view)
                if base is None or base.dtype != view.dtype:
                    geometry.append(_NOT_A_VIEW)
                    return view
                offset = view.storage_offset() - base.storage_offset()
                geometry.extend([view.ndim, *view.shape, *view.stride(), offset])
                return base

            arguments = dict(zip(names, values, strict=True))
            arguments |= {name: _each(base_of, arguments[name]) for name in writes}
            values = (*arguments.values(), geometry)
        return mode.__torch_dispatch__(operator, types, values, keywords)

    torch.library.register_torch_dispatch(
        operator, FunctionalTensorMode, functionalize, lib=library
    )


def rebuild_views(arguments: dict[str, Any], writes: Sequence[str], geometry: list[int]) -> None:
    numbers: Iterator[int] = iter(geometry)

    def view_of(base: Tensor) -> Tensor:
        if (rank := next(numbers)) == _NOT_A_VIEW:
            return base
        shape, strides = list(islice(numbers, rank)), list(islice(numbers, rank))
        return base.as_strided(shape, strides, base.storage_offset() + next(numbers))

    for name in writes:
        arguments[name] = _each(view_of, arguments[name])


def _each(function: Callable[[Tensor], Tensor], written: Written) -> Written:
    if written is None:
        return None
    return function(written) if isinstance(written, Tensor) else list(map(function, written))
