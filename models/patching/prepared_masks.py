"""What a caller's own [B, heads, queries, keys] mask says about padding and sequences."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from .call import Call
from .tracing import is_opaque, refuse_where


def prepared_masks(call: Call) -> list[Tensor]:
    """The mask itself, or those of a mapping from kinds of layer, for full attention first."""
    masks = call.mask if isinstance(call.mask, Mapping) else {"": call.mask}
    kinds = sorted(masks, key=lambda kind: kind != "full_attention")
    return [masks[k] for k in kinds if isinstance(masks[k], Tensor) and masks[k].ndim == 4]


def read_prepared(call: Call, mask: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """[B, cached + T] False for padding, and [B, T] the number of each token's sequence."""
    batch, length = call.tokens.shape[:2]
    if call.cache is not None and is_opaque(mask):
        return None, None
    past = call.past
    if len(mask) not in (1, batch) or mask.shape[2] != length or mask.shape[3] < past + length:
        return None, None
    sees = _sees(mask[..., : past + length]).to(call.tokens.device).expand(batch, -1, -1)
    # A token that cannot see itself is padding.
    real = sees.diagonal(past, 1, 2)
    columns = torch.arange(past, past + length, device=sees.device)
    earliest = torch.where(real, sees.byte().argmax(2), past + length)
    # No token of a sequence, or after it, sees one before it.
    starts = real & (earliest.flip(1).cummin(1).values.flip(1) >= columns)
    return pad(real, (past, 0), value=True), starts.cumsum(1)


def check_apart(mask: Tensor, numbers: Tensor, checked: Tensor) -> None:
    others = (numbers[:, :, None] != numbers[:, None]) & checked[:, :, None]
    refuse_where(_sees(mask) & others, "attention_mask lets packed sequences see each other")


def refuse_branches(call: Call, mask: Tensor) -> None:
    """A mask in which several continuations see one text, and not each other."""
    length = call.tokens.shape[1]
    if call.cache is not None and is_opaque(mask):
        return
    past = call.past
    if mask.shape[2] != length or mask.shape[3] < past + length:
        return
    sees = _sees(mask[..., past : past + length]).to(call.tokens.device)
    columns = torch.arange(length, device=sees.device)
    real = sees.diagonal(0, 1, 2)
    earlier = sees.tril(-1) & real[..., None]
    has_parent = earlier.any(2)
    parent = length - 1 - earlier.flip(2).byte().argmax(2)
    # In a tree, a token sees what its parent sees. Any other mask is for attention alone.
    inherited = sees.gather(1, parent[..., None].expand_as(sees))
    is_tree = ((earlier == inherited).all(2) | ~has_parent).all()
    previous = pad(torch.where(real, columns, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    refuse_where(
        is_tree & has_parent & (parent != previous),
        "attention_mask has branches of one text, which linear attention would run together; "
        "expected each branch in a row of its own",
    )


def _sees(mask: Tensor) -> Tensor:
    """[B, queries, keys]. An additive mask hides a key with a number so low that it weighs 0."""
    return (mask > -1e3 if mask.is_floating_point() else mask != 0).any(1)
