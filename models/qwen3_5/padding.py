"""Keeping padding out of a gated delta layer's two states, wherever it lies."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..patching.layout import Layout
from .mixer import Tokens

Parts = tuple[Tensor, Tensor, Tensor]
#: The raw gate whose softplus and sigmoid are zero. fp16 holds it.
_SHUT = -1e4
_SHARED = "prefillkit_shared"
_Found = TypeVar("_Found")


def has_gaps(valid: Tensor, *, is_preceded: bool, is_followed: bool) -> bool:
    """Whether padding lies between tokens, be they these, cached ones or those of a later call."""
    around = pad(valid, (int(is_preceded), int(is_followed)), value=True)
    return bool(Layout(around).gap_ends().any())


def for_all_layers(valid: Tensor) -> Tensor:
    """A decoder's own view of its mask, on which `once` keeps what the first layer works out."""
    view = valid[:]
    if not torch.compiler.is_compiling():
        vars(view)[_SHARED] = {}
    return view


def is_for_all_layers(valid: Tensor) -> bool:
    return not torch.compiler.is_compiling() and _SHARED in vars(valid)


def once(function: Callable[..., _Found], valid: Tensor, **options: Hashable) -> _Found:
    if not is_for_all_layers(valid):
        return function(valid, **options)
    found, key = vars(valid)[_SHARED], (function, *options.values())
    if key not in found:
        found[key] = function(valid, **options)
    return found[key]  # type: ignore[no-any-return]


def slots_of(valid: Tensor) -> Tensor:
    """For a step's [B, 1] mask, each row's own slot. The kernels skip -1, and give zeros."""
    return torch.arange(len(valid), device=valid.device).where(valid[:, 0], -1)


def last_tokens(rows: Tensor, valid: Tensor, count: int) -> Tensor:
    """Of [B, T, D] rows that have no gaps, after zeros where there are fewer."""
    columns, is_missing = once(_last_columns, valid, count=count)
    return rows.take_along_dim(columns, 1).masked_fill(is_missing, 0)


def _last_columns(valid: Tensor, count: int) -> tuple[Tensor, Tensor]:
    places = torch.arange(1, valid.shape[1] + 1, device=valid.device)
    columns = (places * valid).amax(1, keepdim=True) + torch.arange(-count, 0, device=valid.device)
    return columns.clamp_min(0)[..., None], columns[..., None] < 0


def with_shut_gates(tokens: Tokens, valid: Tensor) -> Tokens:
    """Under padding, the delta rule's state neither decays nor is written."""
    q, k, v, decay, beta = tokens
    padding = once(torch.logical_not, valid)[..., None]
    return q, k, v, decay.masked_fill(padding, _SHUT), beta.masked_fill(padding, _SHUT)


def padding_first(
    rows: Tensor, valid: Tensor, numbers: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """[B, T, D] rows with each sequence's padding moved to its front and zeroed, and their order.

    Args:
        numbers: [B, T] the rising number of each token's sequence, if they are packed.
    """
    order = (valid.int() if numbers is None else 2 * numbers + valid).argsort(dim=1, stable=True)
    return _take(rows, order).masked_fill_(~valid.gather(1, order)[..., None], 0), order


def convolve_over_gaps(
    convolve: Callable[[Tensor], Parts],
    mixed: Tensor,
    valid: Tensor,
    history: Tensor | None,
    numbers: Tensor | None = None,
) -> tuple[Parts, Tensor]:
    """q, k and v as if the padding were not there, and the inputs that end with the last token.

    Args:
        convolve: from [B, T, D] inputs that have no history.
        history: [B, L, D] the inputs before `mixed`.
    """
    past = 0 if history is None else history.shape[1]
    rows = mixed if history is None else torch.cat([history.to(mixed.dtype), mixed], 1)
    rows, order = padding_first(rows, pad(valid, (past, 0), value=True), numbers)
    places = order.argsort(dim=1)[:, past:]
    q, k, v = (_take(part, places) for part in convolve(rows))
    return (q, k, v), rows


def _take(rows: Tensor, columns: Tensor) -> Tensor:
    """`take_along_dim` would read an index for each element."""
    first = torch.arange(len(rows), device=rows.device)[:, None] * rows.shape[1]
    taken = rows.flatten(0, 1).index_select(0, (first + columns).flatten())
    return torch.unflatten(taken, 0, columns.shape)
