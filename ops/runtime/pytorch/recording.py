"""One call of an operator, in a form that can run again on other tensors. See replay.py."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from ..library.backend import Backend
from ..library.selection import host_reads

_WORD = ctypes.sizeof(c_uint64)
_FEW = 2048
#: The latest index values that passed a recording's checks. They can outweigh it, so only those of
#: about one step are kept.
_passed: list[tuple["Recording", list[Any]]] = []
_MOST_PASSED = 32


class Launch(NamedTuple):
    backend: Backend
    device: torch.device
    entry: str
    args: ctypes.Structure
    fields: dict[str, Any]


@dataclass
class Tape:
    """What a call did. It holds the call's tensors, so it is dropped when that returns."""

    arguments: dict[str, Tensor]
    checks: list[tuple[Callable[..., None], tuple[object, ...]]] = field(default_factory=list)
    constants: list[Tensor] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    buffers: list[Tensor] = field(default_factory=list)
    written: list[str] = field(default_factory=list)
    operators: int = 0


class _NotRepeatableError(Exception):
    """The call did more than a recording can, such as copying or converting an input."""


class Recording:
    """It keeps none of the caller's tensors.

    The struct and its tables are kept as one block of words. Each address in it is a base plus an
    offset, where the bases are the arguments, then the buffers, and last the block itself.
    """

    def __init__(self, tape: Tape, results: object) -> None:
        # An operator that calls another may do more with its result.
        if len(tape.launches) != 1 or tape.operators != 1:
            raise _NotRepeatableError
        (launch,), names = tape.launches, list(tape.arguments)
        # An argument that does not reach the kernel may have shaped the call by its values.
        if not all(isinstance(launch.fields.get(name), Tensor) for name in names):
            raise _NotRepeatableError
        self._backend, self._device, self._entry = launch.backend, launch.device, launch.entry
        self._struct, self._constants = type(launch.args), tape.constants
        self._words, self._addresses = _lay_out(launch, tape)
        #: Copies of the block that no thread is using, each with the struct that lies in it.
        self._idle: list[tuple[ctypes.Array[c_uint64], ctypes.Structure]] = []
        self._written = [_position(n == name for n in names) for name in tape.written]
        self._checks = [(check, _refill(given, tape)) for check, given in tape.checks]
        read = sorted({argument for _, (_, places) in self._checks for _, argument in places})
        checked = [tape.arguments[names[i]] for i in read]
        #: The arguments whose values are checked, if it is quicker to look for them in `_passed`.
        self._read = read if all(host_reads(t) and t.numel() <= _FEW for t in checked) else None
        # A buffer may be returned as another dtype of the same size.
        leaves = torch_private.tree_leaves(results)
        dtypes = {t.untyped_storage(): t.dtype for t in leaves if t is not None}
        buffers = [t.view(dtypes.get(t.untyped_storage(), t.dtype)) for t in tape.buffers]
        self._allocators = [_allocator(t) for t in buffers]
        self._results = _views(results, buffers)
        # The rows that were aligned must be so again. Their strides are the same.
        alignment = launch.backend.row_alignment
        offsets = [t.data_ptr() % alignment for t in tape.arguments.values()]
        self._aligned = [i for i, offset in enumerate(offsets) if alignment > 1 and not offset]

    @classmethod
    def of(cls, tape: Tape, results: object) -> "Recording | None":
        try:
            return cls(tape, results)
        except _NotRepeatableError:
            return None

    def takes(self, tensors: tuple[Tensor, ...]) -> bool:
        return not self._aligned or not any(
            tensors[i].data_ptr() % self._backend.row_alignment for i in self._aligned
        )

    def run(self, tensors: tuple[Tensor, ...]) -> Any:
        if self._checks:
            self._check_if_changed(tensors)
        buffers = [allocate() for allocate in self._allocators]
        try:
            words, args = self._idle.pop()
        except IndexError:
            words = type(self._words).from_buffer_copy(self._words)
            args = self._struct.from_buffer(words)
        bases = [*map(Tensor.data_ptr, (*tensors, *buffers)), ctypes.addressof(words)]
        for word, base, offset in self._addresses:
            words[word] = bases[base] + offset
        self._backend.run(self._entry, args, self._device)
        self._idle.append((words, args))
        for argument in self._written:
            torch_private.increment_version((tensors[argument],))
        return self._results(buffers)

    def _check_if_changed(self, tensors: tuple[Tensor, ...]) -> None:
        if self._read is None:
            self._check(tensors)
        # The layers of a step share a few sets of values.
        elif (given := (self, [tensors[i].tolist() for i in self._read])) not in _passed:
            self._check(tensors)
            _passed[:] = given, *_passed[: _MOST_PASSED - 1]

    def _check(self, tensors: tuple[Tensor, ...]) -> None:
        for check, (given, places) in self._checks:
            arguments = list(given)
            for place, argument in places:
                arguments[place] = tensors[argument]
            check(*arguments)


def _position(matches: Iterable[bool]) -> int:
    for position, match in enumerate(matches):
        if match:
            return position
    raise _NotRepeatableError


def _shares(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    shape = tuple(like.shape)
    if like.is_cpu:
        return partial(torch_private.empty_strided_cpu, shape, like.stride(), like.dtype)
    return partial(torch.empty, shape, dtype=like.dtype, device=like.device)


def _lay_out(launch: Launch, tape: Tape) -> tuple["ctypes.Array[c_uint64]", list[tuple[int, ...]]]:
    """The block of words, and the place, base and offset of each address in it."""
    names, kinds = list(tape.arguments), {name: kind for name, kind, *_ in launch.args._fields_}
    words = list(memoryview(bytes(launch.args)).cast("Q"))
    addresses: list[tuple[int, ...]] = []

    def in_buffer(word: int) -> tuple[int, ...]:
        offsets = [(words[word] - t.data_ptr(), t.nbytes) for t in tape.buffers]
        # An empty part may begin at the very end.
        inside = [0 <= at < size for at, size in offsets]
        buffer = _position(inside if any(inside) else (at == size for at, size in offsets))
        return word, len(names) + buffer, offsets[buffer][0]

    for name, value in launch.fields.items():
        word = getattr(type(launch.args), name).offset // _WORD
        if isinstance(value, list):
            first = len(words)
            words += value
            addresses.append((word, -1, first * _WORD))
            if kinds[name] is POINTER(c_void_p):
                addresses += map(in_buffer, range(first, len(words)))
        elif name in names:
            if words[word] != tape.arguments[name].data_ptr():
                raise _NotRepeatableError
            addresses.append((word, names.index(name), 0))
        elif isinstance(value, Tensor) and not any(_shares(value, t) for t in tape.constants):
            # By storage: a copy of an argument may lie just where a buffer ends.
            buffer = _position(_shares(value, t) for t in tape.buffers)
            addresses.append(
                (word, len(names) + buffer, words[word] - tape.buffers[buffer].data_ptr())
            )
    return (c_uint64 * len(words))(*words), addresses


def _refill(given: Sequence[object], tape: Tape) -> tuple[list[object], list[tuple[int, int]]]:
    """A check's arguments without the caller's tensors, and the place and number of each."""
    kept, places = list(given), []
    for place, value in enumerate(given):
        if isinstance(value, Tensor) and not any(value is t for t in tape.constants):
            kept[place] = None
            places.append((place, _position(value is t for t in tape.arguments.values())))
    return kept, places


def _views(result: object, buffers: list[Tensor]) -> Callable[[list[Tensor]], Any]:
    """A function that makes the same results from other buffers."""
    if result is None:
        return lambda _: None
    if isinstance(result, tuple | list):
        kind, parts = type(result), [_views(part, buffers) for part in result]
        return lambda buffers: kind([part(buffers) for part in parts])
    assert isinstance(result, Tensor)
    if not result.numel():
        allocate = _allocator(result)
        return lambda _: allocate()
    index = _position(_shares(result, t) for t in buffers)
    buffer = buffers[index]
    geometry = tuple(result.shape), result.stride(), result.storage_offset()
    if result.dtype != buffer.dtype:
        raise _NotRepeatableError
    if geometry == (buffer.shape, buffer.stride(), 0):
        return itemgetter(index)
    reinterpret = torch_private.reinterpret_tensor
    return lambda buffers: reinterpret(buffers[index], *geometry)
