"""The forward of transformers' gated delta layer, on the fused operators."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.accelerate import force_accelerate_hooks

from ... import ops
from ...ops.runtime.checks import in_forward_mode
from ..packing import bounds_of
from ..stand_in import StandIn, is_hooked, needs_gradients
from .mixer import advance_conv_cache, gates

#: q, k, v, g and beta.
_Tokens = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class FusedForward(StandIn):
    """Stands in for the forward of a gated delta layer."""

    def __call__(
        self,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        cache = kwargs.pop("cache_params", cache)
        if hidden_states.dtype == torch.float64 or self._may_need_gradients(hidden_states, cache):
            return self.stock(hidden_states, cache=cache, attention_mask=attention_mask, **kwargs)
        if attention_mask is not None:
            hidden_states = hidden_states * attention_mask[..., None].to(hidden_states.dtype)
        bounds, numbers = kwargs.get("cu_seq_lens_q"), kwargs.get("seq_idx")
        if bounds is None and numbers is not None:
            bounds = bounds_of(numbers)
        output: Tensor = _forward(self.layer, hidden_states, cache, bounds)
        return output

    def _may_need_gradients(self, hidden: Tensor, cache: Any) -> bool:
        if not torch.is_grad_enabled():
            return in_forward_mode()
        state = None if cache is None else cache.get_recurrent_state(self.layer.layer_idx)
        tensors = (t for t in (hidden, state, *self.layer.parameters()) if t is not None)
        # A hook on a projection can bring in a tensor that is being trained.
        return needs_gradients(*tensors) or any(map(is_hooked, self.layer.children()))


@force_accelerate_hooks("conv1d")
def _forward(layer: Any, hidden: Tensor, cache: Any, bounds: Tensor | None) -> Tensor:
    index, shape = layer.layer_idx, hidden.shape
    # Read first: updating the convolution's state marks this one as present too.
    state = None if cache is None else cache.get_recurrent_state(index)
    if bounds is not None:
        if state is not None or (cache is not None and cache.is_recording_past(index)):
            raise ValueError("packed sequences came with a cache in use, expected a fresh one")
        hidden = hidden.flatten(0, 1)[None]

    mixed, z, b, a = _project(layer, hidden)
    q, k, v = _convolve(layer, mixed, cache, bounds)
    tokens = (q, k, v.view(z.shape), *gates(layer, a, b))
    if cache is not None and cache.is_recording_past(index):
        heads = _scan_for_rollback(tokens, state, cache, index)
    elif state is None:
        heads, state = ops.chunk_gated_delta_rule(
            *tokens, output_final_state=cache is not None, cu_seqlens=bounds
        )
        if cache is not None:
            cache.update_recurrent_state(state, index)
    elif hidden.shape[1] == 1:
        heads = ops.gated_delta_rule_update(*tokens, state, state_v_first=False)
    else:
        heads, _ = ops.chunk_gated_delta_rule(
            *tokens, states=state, state_v_first=False, has_initial_state=True
        )
    gated = layer.norm(heads.view(-1, layer.head_v_dim), z.reshape(-1, layer.head_v_dim))
    output: Tensor = layer.out_proj(gated.view(*shape[:2], layer.value_dim))
    return output


def _project(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The convolution's input [B, T, D], the output gate [B, T, Hv, V], and the two raw gates."""
    if hasattr(layer, "in_proj_qkv"):
        z = layer.in_proj_z(hidden).unflatten(2, (layer.num_v_heads, layer.head_v_dim))
        return layer.in_proj_qkv(hidden), z, layer.in_proj_b(hidden), layer.in_proj_a(hidden)
    # Qwen3-Next interleaves its projections by key head.
    *qkv, z, b, a = layer.fix_query_key_value_ordering(
        layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
    )
    return torch.cat([part.flatten(2) for part in qkv], dim=2), z, b, a


def _convolve(
    layer: Any, mixed: Tensor, cache: Any, bounds: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    index, width, length = layer.layer_idx, layer.conv_kernel_size, mixed.shape[1]
    history = None if cache is None else cache.get_conv_state(index)
    recording = cache is not None and cache.is_recording_past(index)
    in_place = history is not None and not recording
    if history is not None and recording:
        # A recording cache keeps every column, and may have fewer than the filter reads.
        history = pad(history[..., -width:], (width, 0))
    outputs = ops.causal_conv1d_qkv(
        mixed,
        layer.conv1d.weight,
        q_dim=layer.key_dim,
        k_dim=layer.key_dim,
        v_dim=layer.value_dim,
        head_dim=layer.head_k_dim,
        bias=layer.conv1d.bias,
        cu_seqlens=bounds,
        conv_states=history,
        has_initial_state=history is not None,
        history="last",
    )
    if cache is not None:
        columns = None if in_place else (mixed if recording else mixed[:, -width:]).mT
        advance_conv_cache(cache, layer, length, columns)
    return outputs


def _rows(tokens: _Tokens, rows: slice) -> _Tokens:
    q, k, v, g, beta = (t[:, rows] for t in tokens)
    return q, k, v, g, beta


def _scan_for_rollback(tokens: _Tokens, state: Tensor | None, cache: Any, index: int) -> Tensor:
    """Also gives the cache the state after each of the last tokens, which `crop` returns to."""
    batch, length = tokens[0].shape[:2]
    kept = min(cache.get_recurrent_states_to_keep(index), length)
    early, late = _rows(tokens, slice(length - kept)), _rows(tokens, slice(length - kept, None))
    heads, state = ops.chunk_gated_delta_rule(*early, initial_state=state, output_final_state=True)
    assert state is not None
    states = [state] if kept < length else []
    if kept:
        # Each sequence starts from its first slot, and token t's state replaces slot t.
        pool = state.repeat(kept, 1, 1, 1)
        slots = torch.arange(kept * batch, device=pool.device).view(kept, batch).T
        rest = ops.gated_delta_rule_update(*late, pool, state_v_first=False, state_indices=slots)
        heads, states = torch.cat([heads, rest], dim=1), [*states, *pool.chunk(kept)]
    cache.update_recurrent_state(states, index)
    return heads
