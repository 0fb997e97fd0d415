"""What a peer is, and the checks that it computes what our operator does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from prefillkit.bench.timing import Call


class Absent(Exception):
    """The peer has no kernel for this chip or this shape. The message says why."""


def require_close(theirs: object, ours: object) -> None:
    if isinstance(theirs, Tensor) and isinstance(ours, Tensor):
        if theirs.shape != ours.shape:
            raise ValueError(f"it returns {list(theirs.shape)}, not {list(ours.shape)}")
        error = (theirs.float() - ours.float()).norm() / ours.float().norm()
        if not error < 0.02:
            raise ValueError(f"it computes something else: relative error {error:.3g}")
    elif isinstance(theirs, list | tuple) and isinstance(ours, list | tuple):
        for pair in zip(theirs, ours, strict=True):
            require_close(*pair)
    else:
        raise TypeError(f"it returns {type(theirs).__name__}, not {type(ours).__name__}")


def require_same_choice(theirs: Tensor, ours: Tensor) -> None:
    """For top-k: a query's rows come in any order, and near-ties may fall either way."""
    for chosen, expected in zip(theirs.tolist(), ours.tolist(), strict=True):
        if (missed := len(set(expected) - set(chosen))) > len(expected) / 100:
            raise ValueError(f"it misses {missed} of a query's best {len(expected)} rows")


@dataclass(frozen=True)
class Peer:
    #: All that is timed. Inputs are converted before it, and results after.
    call: Call
    #: Takes the first call's result and ours, and raises if they disagree.
    check: Callable[[Any, Any], None] = require_close
