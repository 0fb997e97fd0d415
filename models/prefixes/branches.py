"""Several continuations of one text, which runs once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..caches import CACHE_KEYWORD
from ..patching.branches import Branches
from ..patching.call import Call
from ..patching.stand_in import fallbacks_of, stand_in_of
from ..plain_values import as_flag, check_token_ids
from .forks import fork
from .subject import language_model, no_rows, why_not_shared

#: On the CPU and outside training, only this many of the text's tokens run with the branches. The
#: rest go first, in chunks.
_TRUNK = 512


def forward_branches(
    model: Any, prefix_ids: Tensor, branches: Sequence[Tensor], *, include_last: bool = False
) -> list[Tensor]:
    """The logits that each branch gets when it alone follows the prefix. Gradients flow.

    Args:
        model: a patched model.
        prefix_ids: [P] tokens, at least one.
        branches: each a [length] tensor of tokens.
        include_last: start each result with the logits of the prefix's last token, which score
            the branch's first.

    Returns:
        A [length, vocabulary] tensor for each branch, with one row more for `include_last`.
    """
    include_last, inner = as_flag("include_last", include_last), language_model(model)
    branches = _checked(inner, prefix_ids, branches)
    if not branches:
        return []
    decoder, filled = inner.get_decoder(), [each[None] for each in branches if len(each)]
    prefix = prefix_ids[None]
    family: Any = stand_in_of(decoder)
    call = Call(decoder, {"input_ids": prefix})
    least = family.least_trunk(call)
    reason = why_not_shared(model)
    if least is None and _is_checkpointed(decoder):
        reason = reason or "gradient checkpointing, which takes no cache"
    if reason:
        fallbacks_of(decoder).tell(f"prefillkit runs a prefix for each branch because of {reason}")
    if reason or not filled:
        rows = [_alone(model, prefix, each[None]) for each in branches]
        return rows if include_last else [each[1:] for each in rows]
    if least is None:
        last, *found = _forked(model, prefix, filled)
    else:
        is_whole = decoder.training or _is_checkpointed(decoder) or not prefix.is_cpu
        trunk = len(prefix_ids) if is_whole else min(len(prefix_ids), max(least, _TRUNK))
        row = Branches.of(len(prefix_ids), trunk, [each.shape[1] for each in filled], prefix.device)
        last, *found = _joined(model, prefix, filled, row, family.branch_masks(call, row))
    rows = [found.pop(0) if len(each) else last[:0] for each in branches]
    return [torch.cat([last, each]) for each in rows] if include_last else rows


def _checked(model: Any, prefix: object, branches: Any) -> list[Tensor]:
    if not isinstance(branches, Sequence | Tensor):
        raise TypeError(f"branches is {type(branches).__name__}, expected a list of tensors")
    named = {"prefix_ids": prefix} | {f"branches[{n}]": each for n, each in enumerate(branches)}
    for name, ids in named.items():
        if not isinstance(ids, Tensor) or ids.ndim != 1:
            raise TypeError(f"{name} is not a 1-D tensor of tokens")
        if len(ids) or name == "prefix_ids":
            check_token_ids(ids[None], model, name)
    return [each.to(prefix) for each in branches]


def _is_checkpointed(decoder: Any) -> bool:
    """transformers' checkpoints drop a cache, and torch's wrappers would write to it twice."""
    return any(
        (each.training and vars(each).get("gradient_checkpointing"))
        or "checkpoint_fn" in vars(each)
        for each in decoder.modules()
    )


def _run(model: Any, tokens: Tensor, kept: int | Tensor, **options: Any) -> Any:
    return model(input_ids=tokens, logits_to_keep=kept, return_dict=True, **options)


def _alone(model: Any, prefix: Tensor, branch: Tensor) -> Tensor:
    row, kept = torch.cat([prefix, branch], 1), branch.shape[1] + 1
    logits: Tensor = _run(model, row, kept, use_cache=False).logits[0]
    return logits


def _joined(
    model: Any, prefix: Tensor, branches: list[Tensor], row: Branches, masks: object
) -> list[Tensor]:
    """The logits of the prefix's last token, and then each branch's, from one row."""
    cached, options = row.text - row.trunk, {"attention_mask": masks}
    if cached:
        first = _run(model, prefix[:, :cached], no_rows(prefix), use_cache=True)
        options[CACHE_KEYWORD] = first[CACHE_KEYWORD]
    if getattr(language_model(model).get_decoder().config, "output_router_logits", False):
        # The routers' loss reads the mask, and nobody would get that loss.
        options["output_router_logits"] = False
    positions = torch.arange(cached, row.text, device=prefix.device), row.positions()
    options["position_ids"] = torch.cat(positions)[None]
    tokens = torch.cat([prefix[:, cached:], *branches], 1)
    logits = _run(model, tokens, sum(row.sizes) + 1, use_cache=False, **options).logits
    return list(logits[0].split([1, *row.sizes]))


def _forked(model: Any, prefix: Tensor, branches: list[Tensor]) -> list[Tensor]:
    """The same, with a call for each branch on its own fork of the prefix's cache."""
    first = _run(model, prefix, 1, use_cache=True)
    found = [first.logits[0]]
    for branch in branches:
        # A multimodal model would otherwise shift the positions as for its last image.
        positions = torch.arange(branch.shape[1], device=branch.device)[None] + prefix.shape[1]
        options = {CACHE_KEYWORD: fork(first[CACHE_KEYWORD]), "position_ids": positions}
        found.append(_run(model, branch, 0, use_cache=True, **options).logits[0])
    return found
