"""The bytes that one launch moves: each input is read once, and each output is written once."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

#: These read only the part of their first argument that they return.
_GATHERS = {"embedding", "gather", "index", "index_select"}
#: These touch only as much of their first argument as their last one has.
_SCATTERS = {"index_add_", "index_copy_", "index_put_", "_index_put_impl_", "scatter_add_"}
#: These do not read their first argument.
_BLIND = {"copy_", "fill_", "zero_", "new_zeros", "new_ones", "new_full"}
_STACKS = "gate", "up", "down", "gate_scale", "up_scale", "down_scale"
_POOLS = "states", "conv_states"


def size_of(tensors: Iterable[object]) -> int:
    """An element that is broadcast counts once."""
    return sum(
        each.itemsize
        * math.prod(n for n, step in zip(each.shape, each.stride(), strict=True) if step or not n)
        for each in tensors
        if isinstance(each, Tensor)
    )


def of_torch(name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> int:
    first, others, written = size_of(inputs[:1]), size_of(inputs[1:]), size_of(outputs)
    if name in _GATHERS:
        first = min(first, written)
    elif name in _SCATTERS:
        first = written = min(first, size_of(inputs[-1:]))
    elif name in _BLIND or name.endswith("_like"):
        first = 0
    elif name == "_grouped_mm" and (inputs[0].ndim, inputs[1].ndim) == (2, 3):
        others = _of_chosen(len(inputs[0]), inputs[1])
    return first + others + written


def of_our_kernel(fields: Mapping[str, Any]) -> int:
    """A pool is both read and written. Of stacked experts, each choice reads another one."""
    if "choices" not in fields:
        return size_of([*fields.values(), *map(fields.get, _POOLS)])
    stacks = (_of_chosen(fields["choices"].numel(), fields[name]) for name in _STACKS)
    return sum(stacks) + size_of(value for name, value in fields.items() if name not in _STACKS)


def _of_chosen(choices: int, stack: Tensor) -> int:
    return min(choices, len(stack)) * size_of([stack]) // len(stack)
