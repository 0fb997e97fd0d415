"""Both kinds of mixer on this rank's share of packed sequences. They have gradients."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....models.qwen3_5.attend import has_kernel, run_kernel
from ....models.qwen3_5.attention_layer import run_attention
from ....models.qwen3_5.mixer import Tokens, mix
from ....models.qwen3_5.padding import Parts, with_shut_gates
from ....models.qwen3_5.steps import Steps
from ....models.recomputing import recomputing
from ...convolution import piece_states
from ...gated_delta import cp_chunk_gated_delta_rule
from ...host_and_device import upload
from ...plan import bounds_of, ranges
from ..pack import Delivery, Pack
from .full_attention import attend_to_end, window_of


class PackedLinearAttention:
    def __init__(self, pack: Pack) -> None:
        self._pack, self._whole_rows = pack, int(pack.whole_lens.sum())
        self._valid = None if pack.valid is None else pack.valid[None, pack.own]

    def forward(self, mixer: Any, hidden_states: Tensor, **unused: object) -> Tensor:
        valid = None if self._valid is None else upload(self._valid, hidden_states.device)
        hidden = hidden_states if valid is None else hidden_states * valid[..., None]
        scopes: list[AbstractContextManager[None]] = []
        steps = Steps.of(mixer, hidden)

        def delta_rule(mixer: Any, tokens: Tokens) -> Tensor:
            tokens = tokens if valid is None else with_shut_gates(tokens, valid)
            with scopes.pop():
                return self._delta_rule(steps, tokens)

        output: Tensor = mix(mixer, hidden, partial(self._convolve, steps, scopes), delta_rule)
        return output

    def _convolve(
        self, steps: Steps, scopes: list[AbstractContextManager[None]], mixer: Any, mixed: Tensor
    ) -> Parts:
        """Adds the scope within which autograd does not keep the result."""
        pack, x, starts = self._pack, mixed.squeeze(0), None
        shape = x.shape[1], mixer.conv_kernel_size - 1
        if cut := len(pack.plan.piece_lens):
            zeros = x.new_zeros(cut, *shape)
            starts, _ = piece_states(x, zeros, pack.plan, pack.group, first_row=self._whole_rows)
            starts = F.pad(starts, (0, 0, 0, 0, len(pack.whole_lens), 0))

        convolve = partial(steps.convolve, bounds=pack.bounds)
        inputs = x, mixer.conv1d.weight, mixer.conv1d.bias, starts
        q, k, v = convolve(*inputs)
        scopes.append(recomputing(q, lambda *saved: convolve(*saved)[0], *inputs))
        return q[None], k[None], v[None]

    def _delta_rule(self, steps: Steps, tokens: Tokens) -> Tensor:
        pack, gates, heads = self._pack, steps.options(), []
        whole, pieces = tokens, tokens
        if self._whole_rows and len(pack.plan.piece_lens):
            sizes = [self._whole_rows, len(pack.plan.rows)]
            whole, pieces = zip(*(t.split_with_sizes(sizes, 1) for t in tokens), strict=True)
        if self._whole_rows:
            bounds = bounds_of(pack.whole_lens)
            heads.append(steps.delta_rule(whole, cu_seqlens=bounds)[0])
        if len(pack.plan.piece_lens):
            heads.append(cp_chunk_gated_delta_rule(*pieces, pack.plan, pack.group, **gates)[0])
        return torch.cat(heads, 1) if len(heads) > 1 else heads[0]


class PackedFullAttention:
    """Each of this rank's pieces is a sequence, whose keys are all those up to its end."""

    def __init__(self, pack: Pack) -> None:
        lengths = pack.bounds.diff()
        self._query_lens = lengths = lengths[lengths > 0]
        lasts = pack.own[lengths.cumsum(0) - 1]
        self._key_lens = pack.offsets[lasts] + 1
        keys = ranges(lasts + 1 - self._key_lens, self._key_lens)
        self._deliver = Delivery(pack.owners, pack.is_cut, keys, pack.group)
        self._valid = None if pack.valid is None else pack.valid[None, keys]

    def forward(
        self, attention: Any, hidden_states: Tensor, position_embeddings: Any, **unused: object
    ) -> tuple[Tensor, None]:
        return run_attention(attention, hidden_states, position_embeddings, self._attend), None

    def _attend(self, attention: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = self._deliver(torch.cat([k.to(q.dtype), v.to(q.dtype)], 2)).chunk(2, 2)
        valid = None if self._valid is None else upload(self._valid, q.device)
        if has_kernel(attention, q, k, v):
            options = {
                "cu_seqlens_q": bounds_of(self._query_lens),
                "cu_seqlens_k": bounds_of(self._key_lens),
                "window": window_of(attention),
            }
            return run_kernel(attention, q, k, v, key_valid=valid, **options)
        sizes = self._key_lens.tolist()
        pieces = zip(
            q.split_with_sizes(self._query_lens.tolist(), 1),
            *(each.split_with_sizes(sizes, 1) for each in (k, v)),
            [None] * len(sizes) if valid is None else valid.split_with_sizes(sizes, 1),
            strict=True,
        )
        return torch.cat([attend_to_end(attention, *piece) for piece in pieces], 1)
