"""transformers' caches, read and written in the same way on every supported release.

5.21 added the getters, 5.24 renamed the argument to `cache`, and 5.25 began to count a linear
layer's tokens and to roll its recurrent state back.
"""

from dataclasses import fields
from typing import Any

from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
)
from transformers.modeling_outputs import BaseModelOutputWithPast

#: What a model's forward and its output call the cache.
CACHE_KEYWORD = (
    "cache"
    if any(f.name == "cache" for f in fields(BaseModelOutputWithPast))
    else "past_key_values"
)
#: A `PrefixCache` gives its caches this attribute: how far new tokens' positions are from their
#: columns. transformers keeps that on a multimodal model, for whichever prompt came last.
OWN_OFFSET = "prefillkit_rope_deltas"
#: And this one, until a model is next given the cache: the [1, T] tokens that it holds.
HELD_TOKENS = "prefillkit_tokens"
_PLAIN_UPDATES = tuple(
    layer.update
    for layer in (DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer)
)


def is_stock_cache(cache: Any, index: int) -> bool:
    """Whether a linear layer's states may be written in place, which skips these methods."""
    return isinstance(cache, Cache) and all(
        getattr(type(owner), name, None) is getattr(stock, name)
        for owner, stock in ((cache, Cache), (cache.layers[index], LinearAttentionLayer))
        for name in ("update_conv_state", "update_recurrent_state")
    )


def conv_state(cache: Any, index: int) -> Tensor | None:
    """[B, D, L] past inputs of the convolution. None without a cache, or in a fresh one."""
    state: Tensor | None
    if cache is None:
        state = None
    elif hasattr(cache, "get_conv_state"):
        state = cache.get_conv_state(index)
    else:
        state = cache.layers[index].conv_states[0] if cache.has_previous_state(index, 0) else None
    return state


def recurrent_state(cache: Any, index: int) -> Tensor | None:
    """[B, Hv, K, V], or None likewise. Read it before `advance_conv_state` marks it as present."""
    state: Tensor | None
    if cache is None:
        state = None
    elif hasattr(cache, "get_recurrent_state"):
        state = cache.get_recurrent_state(index)
    else:
        present = cache.has_previous_state(index, 0)
        state = cache.layers[index].recurrent_states[0] if present else None
    return state


def is_recording(cache: Any, index: int) -> bool:
    """Whether the layer keeps its past, so that `crop` can return to it."""
    return cache is not None and getattr(cache.layers[index], "record_past", False)


def states_to_keep(cache: Any, index: int) -> int:
    """After how many of the last tokens a recording layer wants the recurrent state."""
    kept: int = getattr(cache.layers[index], "recurrent_states_to_keep", None) or 0
    return kept if is_recording(cache, index) else 0


class _StatesSincePadding(list[Tensor]):
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) and index < -len(self):
            raise ValueError("a cache cannot be cropped back over padding")
        return super().__getitem__(index)


def limit_rollback(cache: Any, index: int, tokens: int) -> None:
    """Let `crop` go back no further than this, to the end of some padding."""
    if history := getattr(cache.layers[index], "recurrent_states_history", None):
        history[0] = _StatesSincePadding(history[0][max(len(history[0]) - tokens, 0) :])


def advance_conv_state(
    cache: Any, index: int, width: int, tokens: int, last_columns: Tensor | None
) -> None:
    """Count `tokens` more, and append the last of them, [B, D, n], unless the kernel has."""
    if last_columns is not None:
        cache.update_conv_state(last_columns, index, conv_kernel_size=width)
        # The cache has counted these itself.
        tokens -= last_columns.shape[2]
    if (count := getattr(cache.layers[index], "cumulative_length_linear", None)) is not None:
        count.add_(tokens)


def is_static(cache: Any, index: int) -> bool:
    return isinstance(cache.layers[index], StaticLayer)


def holds_plain_keys(cache: Any, index: int) -> bool:
    """Whether `update` takes keys and values alone, and returns them in order."""
    return (
        getattr(type(cache), "update", None) is Cache.update
        and index < len(cache.layers)
        and getattr(type(cache.layers[index]), "update", None) in _PLAIN_UPDATES
    )
