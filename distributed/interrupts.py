"""Holds a signal back until its rank can tell the others.

Python raises `KeyboardInterrupt` between any two bytecodes. Between a meeting and the collective
that it announced, that would leave the other ranks in the collective.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

#: Those whose handlers usually raise.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)

# Only the main thread runs handlers, so only it uses these.
_handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
_pending: list[int] = []
_passes_at_once = False


@contextmanager
def holding_signals() -> Iterator[None]:
    """Their handlers run at `deliver_signals` or afterwards, but at once for a second Ctrl-C."""
    if not _is_main_thread():
        yield
        return
    usual = {number: signal.getsignal(number) for number in _SIGNALS}
    # Within another hold, that leaves none.
    held = {n: h for n, h in usual.items() if callable(h) and h is not _hold}
    _handlers.update(held.items())
    try:
        for number in held:
            signal.signal(number, _hold)
        yield
    finally:
        for number, handler in held.items():
            if signal.getsignal(number) is _hold:
                signal.signal(number, handler)
        if held:
            deliver_signals()


@contextmanager
def passing_signals(at_once: bool) -> Iterator[None]:
    """Within a hold, whether they pass all the same."""
    global _passes_at_once
    if not _is_main_thread():
        yield
        return
    outer, _passes_at_once = _passes_at_once, at_once
    try:
        if at_once:
            deliver_signals()
        yield
    finally:
        _passes_at_once = outer
    if outer:
        deliver_signals()


def deliver_signals() -> None:
    while _pending and _is_main_thread():
        number = _pending.pop(0)
        _handlers[number](number, sys._getframe())


def _hold(number: int, frame: FrameType | None) -> None:
    if _passes_at_once:
        _handlers[number](number, frame)
    elif number not in _pending:
        _pending.append(number)
    elif number == signal.SIGINT:
        _pending.remove(number)
        _handlers[number](number, frame)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
