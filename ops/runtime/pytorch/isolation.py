"""Running some torch code from within a user's call, so that neither can affect the other."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Thread
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

_R = TypeVar("_R")
_DRAW_FLOATS = {torch.rand, torch.randn}
_DRAW_LIKE: dict[object, Callable[..., Any]] = {
    torch.rand_like: torch.rand,
    torch.randn_like: torch.randn,
}
_DRAW = {*_DRAW_FLOATS, torch.randint, torch.randperm, torch.Tensor.normal_}
_MAKE_FLOATS = {*_DRAW_FLOATS, torch.empty, torch.zeros, torch.ones, torch.linspace}


class _OwnDefaults(TorchFunctionMode):
    """torch's random state and default dtype belong to the process, so other threads use them."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = dict(kwargs or {})
        if func in _DRAW_LIKE:
            # These take no generator in older releases.
            func, options = _DRAW_LIKE[func], {"dtype": args[0].dtype, **options}
            args = (args[0].shape,)
        if func in _DRAW:
            options["generator"] = self.generator
        if func in _MAKE_FLOATS and options.get("dtype") is None:
            options["dtype"] = torch.float32
        return func(*args, **options)


@contextmanager
def _free_to_wait(device: torch.device) -> Iterator[None]:
    """A user may have told torch to refuse whatever waits for a GPU."""
    if device.type != "cuda" or not (mode := torch.cuda.get_sync_debug_mode()):
        yield
        return
    torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def isolated(function: Callable[[], _R], device: torch.device) -> _R:
    """Run it on a new thread, and wait for that.

    A new thread has none of the caller's autocast, grad mode, default device, modes or tracing.
    """
    outcome: Future[_R] = Future()

    def run() -> None:
        try:
            index = None if device.type == "cpu" else device.index
            with torch.accelerator.device_index(index), _free_to_wait(device), _OwnDefaults():
                result = function()
            outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)

    # An executor would refuse once the main thread has ended, as it may have in a server.
    Thread(target=run, name="prefillkit").start()
    return outcome.result()
