"""Keeping padding out of a gated delta layer's two states, wherever it lies."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..patching.layout import Layout
from .mixer import Tokens

Parts = tuple[Tensor, Tensor, Tensor]
#: The raw gate whose softplus and sigmoid are zero. fp16 holds it.
_SHUT = -1e4


def has_gaps(valid: Tensor, *, is_preceded: bool, is_followed: bool) -> bool:
    """Whether padding lies between tokens, be they these, cached ones or those of a later call."""
    around = pad(valid, (int(is_preceded), int(is_followed)), value=True)
    return bool(Layout(around).gap_ends().any())


def with_shut_gates(tokens: Tokens, valid: Tensor) -> Tokens:
    """Under padding, the delta rule's state neither decays nor is written."""
    q, k, v, decay, beta = tokens
    padding = ~valid[..., None]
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
