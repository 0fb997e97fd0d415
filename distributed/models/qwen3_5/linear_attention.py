"""A gated delta layer on this rank's rows, through the fused operators."""

from typing import Any

import torch
from torch import Tensor

from ....models.qwen3_5.mixer import advance_conv_cache, gates
from ...gated_delta import cp_causal_conv1d_qkv, cp_chunk_gated_delta_rule
from ...plan import plan_prefill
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
        self._valid = None if valid.all() else valid[..., None]

    def forward(self, mixer: Any, hidden_states: Tensor, **unused: object) -> Tensor:
        hidden = hidden_states[:, : self._segments.rows]
        # As in the stock layer, padding enters the convolution and the recurrence as zeros.
        hidden = (hidden if self._valid is None else hidden * self._valid).flatten(0, 1)
        q, k, v = self._convolve(mixer, mixer.in_proj_qkv(hidden))
        g, beta = gates(mixer, mixer.in_proj_a(hidden), mixer.in_proj_b(hidden))
        heads, state = cp_chunk_gated_delta_rule(
            q[None],
            k[None],
            v[None],
            g[None],
            beta[None],
            self._plan,
            self._segments.group,
            initial_state=self._cache.get_recurrent_state(mixer.layer_idx),
        )
        self._cache.update_recurrent_state(state, mixer.layer_idx)
        if not self._segments.rows:
            return torch.zeros_like(hidden_states)

        gate = mixer.in_proj_z(hidden).view(-1, mixer.head_v_dim)
        gated = mixer.norm(heads.view(-1, mixer.head_v_dim), gate)
        output: Tensor = mixer.out_proj(gated.view(*hidden_states.shape[:2], -1))
        return output

    def _convolve(self, mixer: Any, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        width, length = mixer.conv_kernel_size, self._segments.length
        history = self._cache.get_conv_state(mixer.layer_idx)
        if history is None:
            history = mixed.new_zeros(len(self._plan.piece_lens), mixer.conv_dim, width)
        q, k, v, history = cp_causal_conv1d_qkv(
            mixed,
            mixer.conv1d.weight,
            self._plan,
            self._segments.group,
            q_dim=mixer.key_dim,
            k_dim=mixer.key_dim,
            v_dim=mixer.value_dim,
            head_dim=mixer.head_k_dim,
            bias=mixer.conv1d.bias,
            initial_state=history,
        )
        advance_conv_cache(self._cache, mixer, length, history[..., -length:])
        return q, k, v.view(len(v), mixer.num_v_heads, mixer.head_v_dim)
