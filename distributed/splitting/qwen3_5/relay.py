"""A gated delta layer on two ranks, of which the second goes on from the first one's states.

Each runs one process's code on its cache, so no summaries are needed. The first rank hands over
after its delta rule and the second takes over before its convolution. So the second lags by that
much, and in the next such layer neither waits. Its states go back before attention, where the
ranks have to meet anyway.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....models import caches
from ....models.qwen3_5.linear_attention import MixerCall
from ....models.qwen3_5.mixer import Tokens, mix
from ....models.qwen3_5.padding import Parts
from ...backward_pass import refuse_gradients
from ...collectives import broadcast
from ..family import Prefill

# With fewer in a piece, a sequence's states would outweigh its keys and values.
_LEAST_TOKENS = 128


def can_relay(prefill: Prefill, layer_types: Sequence[str]) -> bool:
    segments = prefill.segments
    linear = (index for index, kind in enumerate(layer_types) if kind == "linear_attention")
    return (
        len(segments.pieces) == segments.group.size() == 2
        and segments.pieces[1].size >= _LEAST_TOKENS
        and all(caches.is_stock_cache(prefill.cache, index) for index in linear)
    )


class RelayedLinearAttention:
    """Stands in for the forward of every gated delta layer during one prefill."""

    def __init__(self, prefill: Prefill, layer_types: Sequence[str]) -> None:
        self._cache, self._segments, self._layer_types = (
            prefill.cache,
            prefill.segments,
            layer_types,
        )
        self._rank, self._batch = prefill.segments.group.rank(), len(prefill.valid)
        valid = prefill.segments.shard(prefill.valid[:, prefill.past :])
        self._valid = None if valid.all() else valid
        #: The layers whose final states the first rank has yet to get.
        self._unreturned: list[Any] = []

    def forward(self, mixer: Any, hidden_states: Tensor, **unused: object) -> Tensor:
        hidden = hidden_states if self._valid is None else hidden_states * self._valid[..., None]
        output: Tensor = mix(mixer, hidden, self._convolve, self._delta_rule)
        return output

    def _convolve(self, mixer: Any, mixed: Tensor) -> Parts:
        refuse_gradients(mixed)
        self._like = mixed.new_empty(0)
        if self._rank == 1:
            self._pass_states([mixer], source=0)
        self._call = MixerCall(mixer, mixed, self._cache, None, self._valid)
        return self._call.convolve(mixer, mixed)

    def _delta_rule(self, mixer: Any, tokens: Tokens) -> Tensor:
        refuse_gradients(*tokens)
        heads = self._call.delta_rule(mixer, tokens)
        if self._rank == 0:
            self._pass_states([mixer], source=0)
        self._unreturned.append(mixer)
        if "linear_attention" not in self._layer_types[mixer.layer_idx + 1 :][:1]:
            self._pass_states(self._unreturned, source=1)
            self._unreturned = []
        return heads

    def _pass_states(self, mixers: list[Any], source: int) -> None:
        """Advance the other rank's cache over the piece of `source`. The layers are alike."""
        cache, first, tokens = self._cache, mixers[0], self._segments.pieces[source].size
        width, heads = (
            first.conv_kernel_size,
            (first.num_v_heads, first.head_k_dim, first.head_v_dim),
        )
        sizes = [first.conv_dim * width, first.value_dim * first.head_k_dim]
        message = self._like.new_empty(len(mixers), self._batch, sum(sizes), dtype=torch.float32)
        columns, states = message.split_with_sizes(sizes, 2)
        columns, states = (
            torch.unflatten(columns, 2, (-1, width)),
            torch.unflatten(states, 2, heads),
        )
        places = zip(mixers, columns, states, strict=True)
        if self._rank == source:
            for mixer, history, state in places:
                history.copy_(caches.conv_state(cache, mixer.layer_idx))
                state.copy_(caches.recurrent_state(cache, mixer.layer_idx))
        broadcast(message, self._segments.group, source)
        if self._rank != source:
            for mixer, history, state in places:
                history = history.to(self._like.dtype)
                caches.advance_conv_state(cache, mixer.layer_idx, width, tokens, history)
                cache.update_recurrent_state(state.contiguous(), mixer.layer_idx)
