"""The forward of transformers' gated delta layer, on the fused operators."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ... import ops
from ...ops.runtime.checks import FLOATS, in_forward_mode
from .. import caches
from ..arguments import Arguments
from ..packing import bounds_of
from ..stand_in import StandIn, has_stock_forward, is_hooked, needs_gradients
from .mixer import Tokens, as_one_row, convolution_options, gate_options, mix

#: A decoder hands every layer all the keywords of the model's call.
ARGUMENTS = Arguments(
    honoured=(
        "hidden_states",
        "cache",
        "cache_params",
        "attention_mask",
        "cu_seq_lens_q",
        "seq_idx",
    ),
    inert=(
        # For full attention.
        *("position_ids", "cache_position", "is_causal"),
        *("cu_seq_lens_k", "max_length_q", "max_length_k"),
        # For the model and its loss.
        *("use_cache", "return_dict", "logits_to_keep", "token_type_ids", "mm_token_type_ids"),
        *("output_attentions", "output_hidden_states", "output_router_logits"),
        *("labels", "shift_labels", "ignore_index", "num_items_in_batch"),
    ),
)
_POSITIONAL = ("hidden_states", "cache", "attention_mask")


class FusedForward(StandIn):
    """Stands in for the forward of a gated delta layer."""

    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(_POSITIONAL, args, strict=False)), **kwargs}
        hidden, mask = given.get("hidden_states"), given.get("attention_mask")
        if hidden is None or len(given) != len(args) + len(kwargs):
            return self.stock(*args, **kwargs)  # It words the error.
        cache = given.get("cache_params") if given.get("cache") is None else given["cache"]
        bounds, numbers = given.get("cu_seq_lens_q"), given.get("seq_idx")
        packed = bounds is not None or numbers is not None

        unknown = ", ".join(ARGUMENTS.for_stock(given))
        if reason := unknown or _reason_for_stock(self.layer, hidden, cache):
            # Before 5.27 it would let the sequences run together, and say nothing.
            if packed and hidden.is_cpu:
                raise ValueError(
                    f"the stock layer must run because of {reason}, and on the CPU it cannot "
                    "keep the sequences of cu_seq_lens_q or seq_idx apart"
                )
            if unknown and not torch.compiler.is_compiling():
                message = f"prefillkit does not know {unknown}, so the slower stock layer runs"
                warnings.warn(message, stacklevel=1)
            return self.stock(*args, **kwargs)

        if packed and cache is not None:
            raise ValueError("packed sequences came with a cache, expected use_cache=False")
        if bounds is None and numbers is not None:
            bounds = bounds_of(numbers)
        if mask is not None:
            hidden = hidden * mask[:, :, None].to(hidden.dtype)
        state = caches.recurrent_state(cache, self.layer.layer_idx)
        convolve, rule = partial(_convolve, cache, bounds), partial(_rule, cache, bounds, state)
        return mix(self.layer, hidden, convolve, rule)


def _reason_for_stock(layer: Any, hidden: Tensor, cache: Any) -> str | None:
    if hidden.dtype not in FLOATS:
        return str(hidden.dtype)
    if cache is not None and not caches.is_stock_cache(cache, layer.layer_idx):
        return "another library's cache"
    # A runtime replaces this step in order to keep the convolution's state itself.
    step = vars(layer).get("_kernel_funcs", {}).get("causal_conv1d_forward")
    if isinstance(step, nn.Module) and not has_stock_forward(step):
        return "another library's convolution"
    return "gradients" if _may_need_gradients(layer, hidden, cache) else None


def _may_need_gradients(layer: Any, hidden: Tensor, cache: Any) -> bool:
    if not torch.is_grad_enabled():
        return in_forward_mode()
    state = caches.recurrent_state(cache, layer.layer_idx)
    tensors = (t for t in (hidden, state, *layer.parameters()) if t is not None)
    # A hook on a projection can bring in a tensor that is being trained.
    inner = (module for module in layer.modules() if module is not layer)
    return needs_gradients(*tensors) or any(map(is_hooked, inner))


def _convolve(
    cache: Any, bounds: Tensor | None, layer: Any, mixed: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    index, width, length = layer.layer_idx, layer.conv_kernel_size, mixed.shape[1]
    history, recording = caches.conv_state(cache, index), caches.is_recording(cache, index)
    in_place = history is not None and not recording
    if history is not None and recording:
        # A recording cache keeps every column, and may have fewer than the filter reads.
        history = pad(history[..., -width:], (width, 0))
    outputs = ops.causal_conv1d_qkv(
        mixed if bounds is None else mixed.flatten(0, 1),
        layer.conv1d.weight,
        cu_seqlens=bounds,
        conv_states=history,
        has_initial_state=history is not None,
        history="last",
        **convolution_options(layer),
    )
    if cache is not None:
        columns = None if in_place else (mixed if recording else mixed[:, -width:]).mT
        caches.advance_conv_state(cache, index, width, length, columns)
    if bounds is None:
        return outputs
    q, k, v = (torch.unflatten(part, 0, mixed.shape[:2]) for part in outputs)
    return q, k, v


def _rule(
    cache: Any, bounds: Tensor | None, state: Tensor | None, layer: Any, tokens: Tokens
) -> Tensor:
    index, gates = layer.layer_idx, gate_options(layer)
    if cache is None:
        tokens = tokens if bounds is None else as_one_row(tokens)
        return ops.chunk_gated_delta_rule(*tokens, cu_seqlens=bounds, **gates)[0]
    if state is None or caches.is_recording(cache, index):
        heads, states = _scan(tokens, gates, state, caches.states_to_keep(cache, index))
        cache.update_recurrent_state(states, index)
        return heads
    if tokens[0].shape[1] == 1:
        return ops.gated_delta_rule_update(*tokens, state, state_v_first=False, **gates)
    return ops.chunk_gated_delta_rule(
        *tokens, states=state, state_v_first=False, has_initial_state=True, **gates
    )[0]


def _rows(tokens: Tokens, rows: slice) -> Tokens:
    q, k, v, g, beta = (t[:, rows] for t in tokens)
    return q, k, v, g, beta


def _scan(
    tokens: Tokens, gates: dict[str, Any], state: Tensor | None, kept: int
) -> tuple[Tensor, Tensor | list[Tensor]]:
    """The output and the final state, or the state after each of the last `kept` tokens too."""
    batch, length = tokens[0].shape[:2]
    kept = min(kept, length)
    early = _rows(tokens, slice(length - kept))
    heads, state = ops.chunk_gated_delta_rule(
        *early, initial_state=state, output_final_state=True, **gates
    )
    assert state is not None
    if not kept:
        return heads, state
    # Each sequence starts from its first slot, and token t's state replaces slot t.
    pool, late = state.repeat(kept, 1, 1, 1), _rows(tokens, slice(length - kept, None))
    slots = torch.arange(kept * batch, device=pool.device).view(kept, batch).T
    rest = ops.gated_delta_rule_update(
        *late, pool, state_v_first=False, state_indices=slots, **gates
    )
    return torch.cat([heads, rest], dim=1), [*([state] if kept < length else []), *pool.chunk(kept)]
