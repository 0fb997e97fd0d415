"""The forward of transformers' gated delta layer, on the fused operators."""

from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ... import ops
from ...ops.runtime.pytorch import gradients
from ...ops.runtime.pytorch.checks import FLOATS
from .. import caches
from ..bounds import bounds_of
from ..patching.arguments import unknown_arguments
from ..patching.branches import Branches
from ..patching.call import by_name
from ..patching.derivatives import differentiable_twice, is_exporting, needs_other_derivatives
from ..patching.layout import Layout
from ..patching.modules import has_stock_forward
from ..patching.stand_in import StandIn
from ..patching.tracing import is_opaque
from ..recomputing import recomputing
from .branches import mix_branches
from .kernel_limits import kernel_refusal
from .mixer import ACTIVATIONS, Tokens, as_one_row, convolution_options, gate_options, mix
from .padding import convolve_over_gaps, has_gaps, with_shut_gates

_POSITIONAL = ("hidden_states", "cache", "attention_mask")
#: Without both, the stock layer lets packed sequences run together, or raises.
_STOCK_PACKS_ON_CUDA = all(map(find_spec, ("fla", "causal_conv1d")))


class FusedForward(StandIn):
    """Stands in for the forward of a gated delta layer."""

    slower = "gated delta layers"

    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = by_name(_POSITIONAL, args, kwargs)
        if given is None or (hidden := given.get("hidden_states")) is None:
            return self.stock(*args, **kwargs)  # It words the error.
        cache = given.get("cache_params") if given.get("cache") is None else given["cache"]
        bounds, numbers = given.get("cu_seq_lens_q"), given.get("seq_idx")
        packed = bounds is not None or numbers is not None

        unknown = unknown_arguments(given)
        reason = f"the unknown argument {unknown}" if unknown else None
        if reason := reason or reason_for_stock(self.layer, hidden, cache):
            if packed and not stock_heeds_packing(hidden.device):
                raise ValueError(
                    f"the stock layer must run because of {reason}, and here it cannot "
                    "keep the sequences of cu_seq_lens_q or seq_idx apart"
                )
            self.fall_back(reason)
            return self.stock(*args, **kwargs)

        if packed and cache is not None:
            raise ValueError("packed sequences came with a cache, expected use_cache=False")
        if bounds is None and numbers is not None:
            bounds = bounds_of(numbers)
        valid = None
        if isinstance(mask := given.get("attention_mask"), Branches):
            with differentiable_twice():
                return mix_branches(self.layer, hidden, mask, cache)
        if mask is not None:
            valid = (mask != 0).expand(hidden.shape[:2])
            hidden = hidden * valid[:, :, None]
        call = MixerCall(cache, bounds, valid, caches.recurrent_state(cache, self.layer.layer_idx))
        with differentiable_twice():
            return mix(self.layer, hidden, call.convolve, call.delta_rule)


def stock_heeds_packing(device: torch.device) -> bool:
    return device.type == "cuda" and _STOCK_PACKS_ON_CUDA


def reason_for_stock(layer: Any, hidden: Tensor, cache: Any) -> str | None:
    if hidden.dtype not in FLOATS:
        return str(hidden.dtype)
    if layer.activation not in ACTIVATIONS:
        return f"the activation {layer.activation!r}"
    if cache is not None and not caches.is_stock_cache(cache, layer.layer_idx):
        return "another library's cache"
    # A runtime replaces this step in order to keep the convolution's state itself.
    step = vars(layer).get("_kernel_funcs", {}).get("causal_conv1d_forward")
    if isinstance(step, nn.Module) and not has_stock_forward(step):
        return "another library's convolution"
    if needs_other_derivatives(hidden, *(layer.parameters() if is_exporting() else ())):
        return "derivatives for torch.func, forward mode or torch.export"
    return kernel_refusal(layer, hidden)


class MixerCall:
    """The convolution and the delta rule of one call.

    Without gradients, the kernels update the cache in place. With them, they read copies of its
    states, which it is about to overwrite and the backward pass needs.
    """

    def __init__(
        self, cache: Any, bounds: Tensor | None, valid: Tensor | None, state: Tensor | None
    ) -> None:
        self._cache, self._bounds, self._valid, self._state = cache, bounds, valid, state
        self._croppable: int | None = None
        self._recomputing: AbstractContextManager[None] | None = None

    def convolve(self, layer: Any, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cache, bounds, index = self._cache, self._bounds, layer.layer_idx
        width, length = layer.conv_kernel_size, mixed.shape[1]
        history, recording = caches.conv_state(cache, index), caches.is_recording(cache, index)
        if self._valid is not None and self._has_gaps(self._valid, history is not None):
            return self._convolve_over_gaps(layer, mixed, self._valid, history)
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

    def _has_gaps(self, valid: Tensor, has_history: bool) -> bool:
        """Whether padding may lie between tokens. Asking an accelerator would cost more."""
        if not valid.is_cpu or is_opaque(valid):
            return True
        return has_gaps(valid, is_preceded=has_history, is_followed=self._cache is not None)

    def _convolve_over_gaps(
        self, layer: Any, mixed: Tensor, valid: Tensor, history: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        cache, bounds, index = self._cache, self._bounds, layer.layer_idx
        width, options = layer.conv_kernel_size, convolution_options(layer)
        bias, numbers = options.pop("bias"), None
        if bounds is not None:
            places = torch.arange(valid.numel(), dtype=bounds.dtype, device=bounds.device)
            numbers = torch.searchsorted(bounds, places, right=True).view(valid.shape)
        if recording := caches.is_recording(cache, index):
            # `crop` drops one of these inputs for each column, and padding has none.
            late = Layout(pad(valid, (1, 0), value=history is not None)).late_padding().any(0)
            self._croppable = int((~late).flip(0).cumprod(0).sum()) if late.any() else None

        def convolve(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            x = rows if bounds is None else rows.flatten(0, 1)
            parts = _convolve(options, x, layer.conv1d.weight, bias, None, bounds)
            q, k, v = (part.view(*rows.shape[:2], *part.shape[-2:]) for part in parts)
            return q, k, v

        history = None if history is None else history[..., -width:].mT
        parts, rows = convolve_over_gaps(convolve, mixed, valid, history, numbers)
        if cache is not None:
            columns = (rows if recording else rows[:, -width:]).mT
            caches.advance_conv_state(cache, index, width, mixed.shape[1], columns)
        return parts

    def delta_rule(self, layer: Any, tokens: Tokens) -> Tensor:
        if self._valid is not None:
            tokens = with_shut_gates(tokens, self._valid)
        scope, self._recomputing = self._recomputing, None
        with nullcontext() if scope is None else scope:
            heads = _rule(self._cache, self._bounds, self._state, layer, tokens)
        if self._croppable is not None:
            caches.limit_rollback(self._cache, layer.layer_idx, self._croppable)
        return heads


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
