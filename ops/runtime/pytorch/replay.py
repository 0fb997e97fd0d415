"""Repeating a call without its Python: what makes a decode step cost microseconds.

The checks, the dispatcher and the filling of the C struct depend only on each tensor's type, shape,
strides, dtype and device, and on the other arguments. When a call comes again with all of those the
same, its steps are noted on a tape. Later ones run a `Recording` of that, with their own addresses.
Checks on the values in tensors go through `on_every_call`, and run whenever those change.

Under the compiler, the profiler or any mode, every call takes the whole path.
"""

import ctypes
import inspect
import os
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from operator import is_, itemgetter
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from .. import torch_private
from ..library import selection
from ..library.backend import Backend
from . import gradients
from .recording import Launch, Recording, Tape

_P = ParamSpec("_P")
_R = TypeVar("_R")

_IS_ON = os.environ.get("PREFILLKIT_REPLAY") != "0" and not torch_private.MISSING
#: An operator forgets its calls when it has met this many kinds, or this many under one key.
_MOST_KINDS, _MOST_VARIANTS = 512, 8
#: A recording grows with the lists in its call, so this many entries count as one more kind. A call
#: with a longer list than the second figure is not kept.
_ENTRIES_A_KIND, _LONGEST_LIST = 16, 1024
_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype})
_TENSORS, _LISTS = frozenset({Tensor, nn.Parameter}), frozenset({list, tuple})


class _Thread(threading.local):
    tape: Tape | None = None


_thread = _Thread()


class _Places:
    """Where the tensors, the scalars and the lists are among the arguments of calls of one form."""

    def __init__(self, kinds: Sequence[type]) -> None:
        self.tensors, self.scalars = (
            _picker([n for n, kind in enumerate(kinds) if kind in group])
            for group in (_TENSORS, _PLAIN)
        )
        self.lists = [n for n, kind in enumerate(kinds) if kind in _LISTS]


def _picker(places: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


@lru_cache(_MOST_KINDS)
def _places(form: tuple[type | str, ...]) -> _Places | None:
    """`form` is the arguments' types, and the keywords. None means that it is never replayed."""
    kinds = [kind for kind in form if isinstance(kind, type)]
    is_plain = (_TENSORS | _PLAIN | _LISTS).issuperset(kinds) and not _TENSORS.isdisjoint(kinds)
    return _Places(kinds) if is_plain else None


class _Variant:
    """Calls that are alike. The second is recorded, because many kinds of call come only once."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.matches = _guard(tensors)
        # A recording would leave the call out of autograd's graph.
        self.tried = gradients.wanted(*tensors)
        self.recording: Recording | None = None


def _guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Whether other tensors are like these, down to their dispatch keys and which are the same."""
    identities = list(map(id, tensors))
    firsts = [identities.index(identity) for identity in identities]
    distinct, in_full = _picker(sorted(set(firsts))), _picker(firsts)
    # torch's test fails if it is given one tensor twice.
    check: Callable[..., bool] = torch_private.TensorGuards(
        *distinct(tuple(tensors)), dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    if len(set(firsts)) == len(firsts):
        return check
    return lambda *others: all(map(is_, others, in_full(others))) and check(*distinct(others))


def replayed(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a function that checks its arguments, calls one operator, and returns views of that."""
    known: dict[tuple[object, ...], list[_Variant]] = {}
    kinds_met = 0
    positional = list(inspect.signature(function).parameters)

    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        nonlocal kinds_met
        if torch.compiler.is_compiling() or torch_private.is_observed() or _thread.tape is not None:
            return function(*args, **kwargs)
        values: tuple[Any, ...] = (*args, *kwargs.values())
        # With the types, because True, 1 and 1.0 are equal but not all allowed.
        form = (*map(type, values), *kwargs)
        if (places := _places(form)) is None:
            return function(*args, **kwargs)
        tensors, scalars = places.tensors(values), places.scalars(values)
        for place in places.lists:
            items = values[place]
            if len(items) > _LONGEST_LIST or not _PLAIN.issuperset(kinds := (*map(type, items),)):
                return function(*args, **kwargs)
            scalars += (tuple(items), kinds)
        if tensors[0].is_nested:
            return function(*args, **kwargs)
        key = places, scalars, tensors[0].shape, selection.routing, torch.is_grad_enabled()

        for variant in known.get(key, ()):
            if variant.matches(*tensors):
                if variant.recording is not None and variant.recording.takes(tensors):
                    replay: _R = variant.recording.run(tensors)
                    return replay
                if variant.tried:
                    return function(*args, **kwargs)
                named: dict[str, Any] = dict(zip(positional, args, strict=False)) | kwargs
                _thread.tape = tape = Tape({n: t for n, t in named.items() if type(t) in _TENSORS})
                try:
                    results = function(*args, **kwargs)
                finally:
                    _thread.tape = None
                variant.tried, variant.recording = True, Recording.of(tape, results)
                return results

        results = function(*args, **kwargs)
        if kinds_met >= _MOST_KINDS:
            known.clear()
            kinds_met = 0
        kinds_met += 1 + sum(len(values[place]) for place in places.lists) // _ENTRIES_A_KIND
        known[key] = [*known.get(key, ())[1 - _MOST_VARIANTS :], _Variant(tensors)]
        return results

    # torch.compile counts its recompilations for each code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return wraps(function)(call) if _IS_ON else function


def on_every_call(check: Callable[..., None], *arguments: object) -> None:
    """Run a check that reads the values of tensors. A recording runs it again."""
    check(*arguments)
    if (tape := _thread.tape) is not None and any(map(torch.is_tensor, arguments)):
        tape.checks.append((check, arguments))


def note_constant(tensor: Tensor) -> None:
    """This tensor was made from a list, so calls that are alike may share it."""
    if (tape := _thread.tape) is not None:
        tape.constants.append(tensor)


def note_launch(
    backend: Backend,
    device: torch.device,
    entry: str,
    args: ctypes.Structure,
    fields: dict[str, Any],
) -> None:
    if (tape := _thread.tape) is not None:
        tape.launches.append(Launch(backend, device, entry, args, fields))


def note_results(results: object, written: Sequence[str]) -> None:
    """What a registered operator allocated, and what it changed in place."""
    if (tape := _thread.tape) is not None:
        returned = results if isinstance(results, tuple) else [results]
        tape.buffers += [t for t in returned if isinstance(t, Tensor) and t.numel()]
        tape.written += written
        tape.operators += 1
