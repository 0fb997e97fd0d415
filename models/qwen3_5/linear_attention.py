"""The forward of transformers' gated delta layer, on the fused operators."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad

from ... import ops
from ...ops.runtime.pytorch import gradients
from ...ops.runtime.pytorch.checks import FLOATS
from .. import caches
from ..packing import bounds_of
from ..patching.arguments import Arguments
from ..patching.derivatives import differentiable_twice, is_exporting, needs_other_derivatives
from ..patching.modules import has_stock_forward
from ..patching.stand_in import StandIn
from ..recomputing import recomputing
from ..versions import series
from .devices import has_kernels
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
#: Without the two libraries below, an earlier one lets packed sequences run together in silence.
_STOCK_CHECKS_PACKING = series(transformers.__version__) >= (5, 27)
_STOCK_PACKS_ON_CUDA = all(map(find_spec, ("fla", "causal_conv1d")))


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
            if packed and not _stock_heeds_packing(hidden):
                raise ValueError(
                    f"the stock layer must run because of {reason}, and here it cannot "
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
        call = _Call(cache, bounds, caches.recurrent_state(cache, self.layer.layer_idx))
        with differentiable_twice():
            return mix(self.layer, hidden, call.convolve, call.delta_rule)


def _stock_heeds_packing(hidden: Tensor) -> bool:
    """Whether it keeps the sequences apart, or else raises."""
    return not hidden.is_cpu and (
        _STOCK_CHECKS_PACKING or (hidden.is_cuda and _STOCK_PACKS_ON_CUDA)
    )


def _reason_for_stock(layer: Any, hidden: Tensor, cache: Any) -> str | None:
    if hidden.dtype not in FLOATS:
        return str(hidden.dtype)
    if cache is not None and not caches.is_stock_cache(cache, layer.layer_idx):
        return "another library's cache"
    # A runtime replaces this step in order to keep the convolution's state itself.
    step = vars(layer).get("_kernel_funcs", {}).get("causal_conv1d_forward")
    if isinstance(step, nn.Module) and not has_stock_forward(step):
        return "another library's convolution"
    if needs_other_derivatives(hidden, *(layer.parameters() if is_exporting() else ())):
        return "derivatives for torch.func, forward mode or torch.export"
    return None if has_kernels(layer, hidden) else "the limits of this device's kernels"


class _Call:
    """The convolution and the delta rule of one call.

    Without gradients, the kernels update the cache in place. With them, they read copies of its
    states, which it is about to overwrite and the backward pass needs.
    """

    def __init__(self, cache: Any, bounds: Tensor | None, state: Tensor | None) -> None:
        self._cache, self._bounds, self._state = cache, bounds, state
        self._recomputing: AbstractContextManager[None] | None = None

    def convolve(self, layer: Any, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cache, bounds, index = self._cache, self._bounds, layer.layer_idx
        width, length = layer.conv_kernel_size, mixed.shape[1]
        history, recording = caches.conv_state(cache, index), caches.is_recording(cache, index)
        x = mixed if bounds is None else mixed.flatten(0, 1)
        weight, options = layer.conv1d.weight, convolution_options(layer)
        trains = gradients.wanted(x, weight, options["bias"], history)
        in_place = history is not None and not recording and not trains
        if in_place:
            q, k, v = ops.causal_conv1d_qkv(
                x, weight, conv_states=history, has_initial_state=True, history="last", **options
            )
        else:
            if history is not None:
                # A recording cache keeps every column, and may have fewer than the filter reads.
                history = pad(history[..., -width:], (width, 0))[..., 1 - width :]
            inputs = x, weight, options.pop("bias"), history, bounds
            q, k, v = _convolve(options, *inputs)
            if trains:
                self._recomputing = recomputing(q, lambda *t: _convolve(options, *t)[0], *inputs)
        if cache is not None:
            columns = None if in_place else (mixed if recording else mixed[:, -width:]).mT
            caches.advance_conv_state(cache, index, width, length, columns)
        if bounds is not None:
            q, k, v = (torch.unflatten(part, 0, mixed.shape[:2]) for part in (q, k, v))
        return q, k, v

    def delta_rule(self, layer: Any, tokens: Tokens) -> Tensor:
        scope, self._recomputing = self._recomputing, None
        with nullcontext() if scope is None else scope:
            return _rule(self._cache, self._bounds, self._state, layer, tokens)


def _convolve(
    sizes: dict[str, Any],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    history: Tensor | None,
    bounds: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return ops.causal_conv1d_qkv(
        x, weight, bias=bias, cu_seqlens=bounds, initial_states=history, **sizes
    )


def _rule(
    cache: Any, bounds: Tensor | None, state: Tensor | None, layer: Any, tokens: Tokens
) -> Tensor:
    index, gates = layer.layer_idx, gate_options(layer)
    if cache is None:
        tokens = tokens if bounds is None else as_one_row(tokens)
        return ops.chunk_gated_delta_rule(*tokens, cu_seqlens=bounds, **gates)[0]
    trains = gradients.wanted(*tokens, state, gates["A_log"], gates["dt_bias"])
    if state is None or trains or caches.is_recording(cache, index):
        state = state.clone() if trains and state is not None else state
        heads, states = _scan(tokens, gates, state, caches.states_to_keep(cache, index), trains)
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
    tokens: Tokens, gates: dict[str, Any], state: Tensor | None, kept: int, trains: bool
) -> tuple[Tensor, Tensor | list[Tensor]]:
    """The output and the final state, or the state after each of the last `kept` tokens too."""
    length = tokens[0].shape[1]
    kept = min(kept, length)
    early = _rows(tokens, slice(length - kept)) if kept else tokens
    heads, state = _chunk(early, gates, state)
    if not kept:
        return heads, state
    steps = _differentiable_steps if trains else _steps
    rest, states = steps(_rows(tokens, slice(length - kept, None)), gates, state)
    return torch.cat([heads, rest], dim=1), [*([state] if kept < length else []), *states]


def _chunk(tokens: Tokens, gates: dict[str, Any], state: Tensor | None) -> tuple[Tensor, Tensor]:
    heads, state = ops.chunk_gated_delta_rule(
        *tokens, initial_state=state, output_final_state=True, **gates
    )
    assert state is not None
    return heads, state


def _steps(tokens: Tokens, gates: dict[str, Any], state: Tensor) -> tuple[Tensor, list[Tensor]]:
    batch, length = tokens[0].shape[:2]
    # Each sequence starts from its first slot, and token t's state replaces slot t.
    pool = state.repeat(length, 1, 1, 1)
    slots = torch.arange(length * batch, device=pool.device).view(length, batch).T
    heads = ops.gated_delta_rule_update(
        *tokens, pool, state_v_first=False, state_indices=slots, **gates
    )
    return heads, list(pool.chunk(length))


def _differentiable_steps(
    tokens: Tokens, gates: dict[str, Any], state: Tensor
) -> tuple[Tensor, list[Tensor]]:
    heads, states = [], []
    for t in range(tokens[0].shape[1]):
        # After a rollback, the cache overwrites the state that it returned to.
        head, state = _chunk(_rows(tokens, slice(t, t + 1)), gates, state.clone())
        heads.append(head)
        states.append(state)
    return torch.cat(heads, dim=1), states
