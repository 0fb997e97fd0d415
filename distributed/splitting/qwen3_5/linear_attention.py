"""A gated delta layer on this rank's rows, through the fused operators."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .... import ops
from ....models import caches
from ....models.qwen3_5.mixer import Tokens, as_one_row, convolution_options, gate_options, mix
from ....models.qwen3_5.padding import (
    Parts,
    convolve_over_gaps,
    has_gaps,
    padding_first,
    with_shut_gates,
)
from ...backward_pass import refuse_gradients
from ...convolution import cp_causal_conv1d_qkv
from ...plan import plan_prefill
from ...split_rule import SplitRule
from ..family import Prefill


class SplitLinearAttention:
    """Stands in for the forward of every Qwen3_5GatedDeltaNet during one prefill."""

    def __init__(self, prefill: Prefill) -> None:
        self._cache = prefill.cache
        self._segments = segments = prefill.segments
        # Flattened, a rank's [B, rows] rectangle is its share of B packed sequences of one length.
        batch, group = len(prefill.valid), segments.group
        self._plan = plan_prefill(
            [segments.length] * batch, [0] * batch, group.size(), group.rank(), segments.plan.split
        )
        valid = segments.plan.shard(prefill.valid[:, prefill.past :], dim=1)
        self._valid, self._all_valid = (
            None if valid.all() else valid,
            prefill.valid[:, prefill.past :],
        )
        self._has_gaps = has_gaps(self._all_valid, is_preceded=prefill.past > 0, is_followed=True)

    def forward(self, mixer: Any, hidden_states: Tensor, **unused: object) -> Tensor:
        hidden = hidden_states[:, : self._segments.rows]
        hidden = hidden if self._valid is None else hidden * self._valid[..., None]
        rule = partial(self._delta_rule, caches.recurrent_state(self._cache, mixer.layer_idx))
        output: Tensor = mix(mixer, hidden, self._convolve, rule)
        return output if self._segments.rows else torch.zeros_like(hidden_states)

    def _convolve(self, mixer: Any, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        index, width, length = mixer.layer_idx, mixer.conv_kernel_size, self._segments.length
        history = caches.conv_state(self._cache, index)
        if history is None:
            history = mixed.new_zeros(len(mixed), mixer.conv_dim, width)
        refuse_gradients(mixed)
        if self._has_gaps:
            parts, last = self._convolve_over_gaps(mixer, mixed, history.mT)
            caches.advance_conv_state(self._cache, index, width, length, last.mT)
            return parts
        # In grad mode, ranks would ask each other whether they need gradients.
        with torch.no_grad():
            *outputs, history = cp_causal_conv1d_qkv(
                mixed.flatten(0, 1),
                mixer.conv1d.weight,
                self._plan,
                self._segments.group,
                initial_state=history,
                **convolution_options(mixer),
            )
        caches.advance_conv_state(self._cache, index, width, length, history[..., -length:])
        q, k, v = (torch.unflatten(part, 0, mixed.shape[:2]) for part in outputs)
        return q, k, v

    def _convolve_over_gaps(
        self, mixer: Any, mixed: Tensor, history: Tensor
    ) -> tuple[Parts, Tensor]:
        """Each piece sends its last tokens, wherever they lie. Also returns the last of all."""
        segments, width = self._segments, mixer.conv_kernel_size
        valid = [self._all_valid[:, piece.start : piece.end] for piece in segments.pieces]
        own = list(zip(segments.mine, segments.split(mixed), strict=True))
        ends = [padding_first(rows, valid[piece.index])[0][:, -width:] for piece, rows in own]
        halos = segments.exchange(ends, [min(piece.size, width) for piece in segments.pieces])
        histories = [history[:, -width:].to(mixed.dtype)]
        for halo, flags in zip(halos, valid, strict=True):
            is_token = pad(flags.int().sort(1).values[:, -width:].bool(), (width, 0), value=True)
            rows, _ = padding_first(torch.cat([histories[-1], halo], 1), is_token)
            histories.append(rows[:, -width:])

        def convolve(rows: Tensor) -> Parts:
            return ops.causal_conv1d_qkv(rows, mixer.conv1d.weight, **convolution_options(mixer))

        pieces = (
            convolve_over_gaps(convolve, rows, valid[piece.index], histories[piece.index])[0]
            for piece, rows in own
        )
        q, k, v = (torch.cat(parts, 1) for parts in zip(*pieces, strict=True))
        return (q, k, v), histories[-1]

    def _delta_rule(self, state: Tensor | None, mixer: Any, tokens: Tokens) -> Tensor:
        refuse_gradients(*tokens)
        tokens = tokens if self._valid is None else with_shut_gates(tokens, self._valid)
        cache, index = self._cache, mixer.layer_idx
        in_place = caches.is_stock_cache(cache, index)
        if state is None:
            shape = (len(tokens[0]), mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim)
            state = tokens[0].new_zeros((), dtype=torch.float32).expand(shape)
            if in_place:
                state = cache.update_recurrent_state(state, index)
        state = state if in_place else state.clone()
        rule = SplitRule(self._plan, self._segments.group, gate_options(mixer))
        heads, _ = rule.advance(as_one_row(tokens), state)
        if not in_place:
            cache.update_recurrent_state(state, index)
        return heads
