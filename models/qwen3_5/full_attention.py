"""Full attention on a padded or packed batch, a sequence at a time, with no mask of tokens squared.

The layers keep transformers' code. They get a mask that takes no memory, and that steps in when it
reaches `scaled_dot_product_attention`, as torch's own causal biases do.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from ...ops.runtime.torch_private import is_compiled_in_place, tree_map_only, without_subclasses
from ..patching.call import Call
from ..patching.classes import class_name
from ..patching.layout import Layout
from ..patching.modules import hook_reads_keywords, is_stock
from ..patching.tracing import is_opaque

#: Up to this many queries times keys, one masked call for the batch is faster than one a sequence.
_SMALL_MASK = 1 << 16
#: Kernels skip no keys under a mask, so a tile wastes half of its square. The CPU's kernel takes
#: its widest blocks of queries from 768 rows on.
QUERY_TILE = 768


def attention_masks(call: Call, layout: Layout) -> dict[str, Tensor] | None:
    """The mask for each kind of attention layer, or None where transformers' own serve as well."""
    marks = layout.valid if layout.starts is None else layout.starts
    length = call.tokens.shape[1]
    if marks is None or length == 1:
        return None
    is_large = not is_opaque(marks) and marks.shape[1] * length > _SMALL_MASK
    is_lazy = is_large and call.attention == "sdpa" and _is_passed_on(call.decoder)
    if not is_lazy and layout.starts is None:
        return None
    masks = {}
    for kind in dict.fromkeys(call.config.layer_types):
        if kind != "linear_attention":
            reach = _reach(call, layout, kind)
            masks[kind] = _LazyMask.of(reach) if is_lazy else reach.dense()
    if call.attention == "eager":
        lowest, dtype = torch.finfo(call.decoder.dtype).min, call.decoder.dtype
        return {kind: torch.where(sees, 0.0, lowest).to(dtype) for kind, sees in masks.items()}
    return masks


def _is_passed_on(decoder: nn.Module) -> bool:
    """Whether only transformers' code meets the mask. A hook may write to it."""
    modules = (m for layer in decoder.get_submodule("layers").children() for m in layer.modules())
    return not any(
        hook_reads_keywords(m) or is_compiled_in_place(m) or not is_stock(m)
        for m in modules
        if hasattr(m, "self_attn") or class_name(m).endswith("Attention")
    )


@dataclass(frozen=True)
class _Reach:
    """Which keys each new token sees."""

    valid: Tensor  # [B, keys] for the keys that end with the last query's own
    numbers: Tensor | None  # [B, queries] each token's sequence, if they are packed
    queries: int
    keys: int  # A static cache gives its unused rows too.
    window: int | None

    def dense(self) -> Tensor:
        sees = _causal(self.valid, self.queries, self.window)
        if self.numbers is not None:
            sees = sees & (self.numbers[:, None, :, None] == self.numbers[:, None, None])
        return pad(sees, (0, self.keys - sees.shape[3]))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """On [B, heads, tokens, D]. Cutting with `split` keeps the backward pass linear too."""
        valid, numbers = self.valid.cpu(), None if self.numbers is None else self.numbers.cpu()
        k, v = k[:, :, : valid.shape[1]], v[:, :, : valid.shape[1]]
        parts: list[Tensor] = []
        for index, row in enumerate(zip(*(torch.split(t, 1) for t in (q, k, v)), strict=True)):
            sequences: Any = [(*row, valid[index])]
            if numbers is not None:
                sizes = torch.unique_consecutive(numbers[index], return_counts=True)[1].tolist()
                cut = (
                    *(t.split_with_sizes(sizes, 2) for t in row),
                    valid[index].split_with_sizes(sizes),
                )
                sequences = zip(*cut, strict=True)
            for sequence in sequences:
                parts += _attend_one(*sequence, window=self.window, attend=attend)
        heads = torch.cat([part.transpose(1, 2) for part in parts], 1)
        return heads.view(len(q), self.queries, *heads.shape[2:]).transpose(1, 2)


def _reach(call: Call, layout: Layout, kind: str) -> _Reach:
    (batch, length), valid = call.tokens.shape[:2], layout.valid
    if valid is None:
        valid = torch.ones(batch, length, dtype=torch.bool, device=call.tokens.device)
    keys, first = length, 0
    if call.cache is not None:
        keys, first = call.cache.get_mask_sizes(length, call.config.layer_types.index(kind))
    window = call.config.sliding_window if kind == "sliding_attention" else None
    numbers = None if layout.starts is None else layout.numbers()
    return _Reach(valid[:, first:], numbers, length, keys, window)


def _causal(valid: Tensor, queries: int, window: int | None) -> Tensor:
    """[B, 1, queries, keys], for queries that end where the keys do."""
    keys = valid.shape[1]
    sees = valid.new_ones(queries, keys).tril(keys - queries)
    sees = sees if window is None else sees.triu(keys - queries - window + 1)
    return sees & valid[:, None, None]


def _attend_one(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    valid: Tensor,
    *,
    window: int | None,
    attend: Callable[..., Tensor],
) -> Iterator[Tensor]:
    """A sequence's outputs, in parts. Up to its first gap or its window, it needs no mask."""
    past, count = len(valid) - q.shape[2], len(valid)
    first = int((~valid).cumprod(0).sum())
    start = max(first, past)
    if start > past:
        yield q.new_zeros(*q.shape[:2], start - past, v.shape[3])
    if past <= first < count:
        start = first + min(int(valid[first:].cumprod(0).sum()), window or count)
        keys = slice(first, start)
        yield attend(q[:, :, first - past : start - past], k[:, :, keys], v[:, :, keys], None, True)
    for begin in range(start, count, QUERY_TILE):
        end = min(begin + QUERY_TILE, count)
        keys = slice(max(first, begin - (window or count) + 1), end)
        mask = _causal(valid[None, keys].to(q.device), end - begin, window)
        yield attend(q[:, :, begin - past : end - past], k[:, :, keys], v[:, :, keys], mask, False)


class _LazyMask(Tensor):
    """Whatever else reads its values gets the dense mask."""

    reach: _Reach

    @staticmethod
    def of(reach: _Reach) -> Tensor:
        shape = (len(reach.valid), 1, reach.queries, reach.keys)
        mask = reach.valid.new_ones(()).expand(shape).as_subclass(_LazyMask)
        mask.reach = reach
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        with without_subclasses():
            is_query = func.__name__ in ("size", "dim", "numel", "is_floating_point", "__get__")
            if is_query and not isinstance(answer := func(*args, **kwargs), Tensor):
                return answer
            # accelerate moves each layer's arguments to its device.
            is_move = func.__name__ == "to" and isinstance(args[0], cls)
            if is_move and func(args[0][..., :1, :1], *args[1:], **kwargs).dtype == torch.bool:
                return args[0]
        args, kwargs = tree_map_only(cls, lambda mask: mask.reach.dense(), (args, kwargs))
        return func(*args, **kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: _LazyMask,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    reach, attend = attn_mask.reach, partial(_sdpa, dropout_p, options)
    if is_causal or (len(query), 1, query.shape[-2], key.shape[-2]) != attn_mask.shape:
        return attend(query, key, value, reach.dense().to(query.device), is_causal)
    return reach.attend(query, key, value, attend)


def _sdpa(
    dropout: float,
    options: dict[str, Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
) -> Tensor:
    return scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, **options)
