"""Appending to a dynamic cache's keys and values without copying those that it has.

transformers concatenates, which for a decode step takes longer than the attention. Here a layer's
two tensors are views of longer ones. It stays a plain layer, whatever is done to it afterwards.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from ..ops.runtime.pytorch import gradients
from ..ops.runtime.torch_private import in_forward_mode, in_torch_func, is_tracing

#: A shorter cache is copied as quickly.
_LEAST_TO_GROW = 256


@dataclass
class _Room:
    """What is known of the memory after a dynamic layer's keys and values."""

    columns: int = 0
    #: The views that were last made of it. Others may end sooner, as after `crop`, and then the
    #: columns that follow them may be in use.
    views: tuple[Callable[[], Tensor | None], ...] = ()
    reserved: int = 0


_rooms = weakref.WeakKeyDictionary[Any, _Room]()


@contextmanager
def reserving(cache: Any, columns: int) -> Iterator[None]:
    """Inside, `extend` knows how long the cache is going to be."""
    rooms = [_rooms.setdefault(layer, _Room()) for layer in cache.layers]
    for room in rooms:
        room.reserved = columns
    try:
        yield
    finally:
        for room in rooms:
            room.reserved = 0


def extend(cache: Any, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """`cache.update`. A long dynamic cache gets room to grow in, and is not copied each time."""
    layer, new = cache.layers[index], (keys, values)
    if torch.compiler.is_compiling() or not _can_grow(cache, layer, new):
        return cache.update(keys, values, index)  # type: ignore[no-any-return]
    past, room = layer.get_seq_length(), _rooms.get(layer) or _Room()
    end = past + keys.shape[2]
    if past < _LEAST_TO_GROW and room.reserved < end:
        return cache.update(keys, values, index)  # type: ignore[no-any-return]
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    held: tuple[Tensor, ...] = layer.keys, layer.values
    columns, memory = room.columns, held
    is_ours = columns >= end and all(map(is_, held, (view() for view in room.views)))
    if not is_ours or (held[0].is_inference() and not torch.is_inference_mode_enabled()):
        columns = room.reserved if room.reserved >= end else end + end // 8
        memory = tuple(map(partial(_moved, past, columns), held, new))
    append: Any = _Appended.apply if gradients.wanted(*held, *new) else _appended
    layer.keys, layer.values = grown = tuple(map(partial(append, past), held, new, memory))
    room.columns, room.views, _rooms[layer] = columns, tuple(map(weakref.ref, grown)), room
    return layer.keys, layer.values


def _can_grow(cache: Any, layer: Any, new: tuple[Tensor, Tensor]) -> bool:
    if type(layer).update is not DynamicLayer.update or cache.offloading or in_torch_func():
        return False
    if "update" in vars(cache) or "update" in vars(layer) or in_forward_mode() or is_tracing():
        return False
    held = (layer.keys, layer.values) if layer.get_seq_length() else new
    return all(
        type(old) is type(part) is Tensor
        and old.is_cpu
        and (old.dtype, old.shape[:2], old.shape[3]) == (part.dtype, part.shape[:2], part.shape[3])
        for old, part in zip(held, new, strict=True)
    )


def _moved(past: int, columns: int, old: Tensor, new: Tensor) -> Tensor:
    memory = new.new_empty(*new.shape[:2], columns, new.shape[3])
    if past:
        memory[:, :, :past] = old.detach()
    # A pickle of the cache holds all of this memory.
    memory[:, :, past + new.shape[2] :] = 0
    return memory


def _appended(past: int, old: Tensor, new: Tensor, memory: Tensor) -> Tensor:
    """`cat([old, new])`, where `memory` begins with `old`. Autograd may have saved that, and its
    values stay, so the write goes through `data` and is not counted."""
    grown = memory.data.as_strided(
        (*new.shape[:2], past + new.shape[2], new.shape[3]), memory.stride()
    )
    grown[:, :, past:] = new
    return grown.data


class _Appended(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, past: int, *tensors: Tensor) -> Tensor:
        ctx.past = past
        return _appended(past, *tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, grad[:, :, : ctx.past] if ctx.past else None, grad[:, :, ctx.past :], None
