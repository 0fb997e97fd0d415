"""The forward of transformers' gated delta layer, on the fused operators."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ... import ops
from ...ops.runtime.library.selection import host_reads
from ...ops.runtime.pytorch import gradients
from ...ops.runtime.pytorch.checks import FLOATS
from .. import caches, libraries
from ..backends import is_trained, runs_cpu_kernels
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
from .padding import (
    Parts,
    convolve_over_gaps,
    has_gaps,
    is_for_all_layers,
    last_tokens,
    once,
    slots_of,
    with_shut_gates,
)
from .steps import Steps

_POSITIONAL = ("hidden_states", "cache", "attention_mask")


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
            valid = mask if is_for_all_layers(mask) else (mask != 0).expand(hidden.shape[:2])
        call = MixerCall(self.layer, hidden, cache, bounds, valid)
        with differentiable_twice():
            return mix(self.layer, call.without_padding(hidden), call.convolve, call.delta_rule)


def stock_heeds_packing(device: torch.device) -> bool:
    """Without both libraries, the stock layer lets packed sequences run together, or raises."""
    return bool(libraries.convolution_on(device) and libraries.delta_rule_on(device))


def reason_for_stock(layer: Any, hidden: Tensor, cache: Any) -> str | None:
    if hidden.dtype not in FLOATS:
        return str(hidden.dtype)
    if layer.activation not in ACTIVATIONS:
        return f"the activation {layer.activation!r}"
    if cache is not None and not caches.is_stock_cache(cache, layer.layer_idx):
        return "another library's cache"
    # A runtime replaces this step in order to keep the convolution's state itself.
    if _is_replaced(layer, "causal_conv1d_forward"):
        return "another library's convolution"
    if (
        not runs_cpu_kernels(hidden)
        and _is_replaced(layer, "chunk_gated_delta_rule")
        and is_trained(layer, hidden)
    ):
        return "a delta rule from the Hub, which has a backward kernel"
    if needs_other_derivatives(hidden, *(layer.parameters() if is_exporting() else ())):
        return "derivatives for torch.func, forward mode or torch.export"
    return kernel_refusal(layer, hidden)


def _is_replaced(layer: Any, function: str) -> bool:
    """As `kernelize` replaces one of the functions that the stock layer calls."""
    step = vars(layer).get("_kernel_funcs", {}).get(function)
    return isinstance(step, nn.Module) and not has_stock_forward(step)


class MixerCall:
    """The convolution and the delta rule of one call.

    Without gradients, the kernels update the cache in place. With them, they read copies of its
    states, which it is about to overwrite and the backward pass needs.
    """

    def __init__(
        self, layer: Any, hidden: Tensor, cache: Any, bounds: Tensor | None, valid: Tensor | None
    ) -> None:
        self._cache, self._bounds, self._valid = cache, bounds, valid
        self._state = caches.recurrent_state(cache, layer.layer_idx)
        self._steps = Steps.of(
            layer, hidden, self._state, caches.conv_state(cache, layer.layer_idx)
        )
        self._croppable: int | None = None
        self._recomputing: AbstractContextManager[None] | None = None
        #: Those of a padded step on an accelerator, whose kernels then skip the padding.
        self._slots = None
        is_step = hidden.shape[1] == 1 and self._state is not None and not self._steps.on_libraries
        if (
            valid is not None
            and is_step
            and not (host_reads(valid) or caches.is_recording(cache, layer.layer_idx))
        ):
            self._slots, self._valid = once(slots_of, valid), None

    def without_padding(self, hidden: Tensor) -> Tensor:
        return hidden if self._valid is None else hidden * self._valid[:, :, None]

    def convolve(self, layer: Any, mixed: Tensor) -> Parts:
        cache, bounds, valid, index = self._cache, self._bounds, self._valid, layer.layer_idx
        width, length = layer.conv_kernel_size, mixed.shape[1]
        history, recording = caches.conv_state(cache, index), caches.is_recording(cache, index)
        if valid is not None and _has_gaps(valid, history is not None, recording):
            return self._convolve_over_gaps(layer, mixed, valid, history)
        x = mixed if bounds is None else mixed.flatten(0, 1)
        weight, bias = layer.conv1d.weight, layer.conv1d.bias
        trains = self._steps.on_libraries or gradients.wanted(x, weight, bias, history)
        in_place = history is not None and not recording and not trains
        if in_place:
            pool: dict[str, Any] = {"conv_states": history, "cache_indices": self._slots}
            q, k, v = ops.causal_conv1d_qkv(
                x,
                weight,
                **pool,
                has_initial_state=True,
                history="last",
                **convolution_options(layer),
            )
        else:
            if history is not None:
                # A recording cache keeps every column, and may have fewer than the filter reads.
                history = pad(history[..., -width:], (width, 0))[..., 1 - width :]
            convolve, inputs = self._steps.convolve, (x, weight, bias, history, bounds)
            q, k, v = convolve(*inputs)
            if trains and not self._steps.on_libraries:
                self._recomputing = recomputing(q, lambda *saved: convolve(*saved)[0], *inputs)
        if cache is not None:
            columns = None if in_place else self._to_keep(mixed, width, history, recording).mT
            caches.advance_conv_state(cache, index, width, length, columns)
        if bounds is not None:
            q, k, v = (torch.unflatten(part, 0, mixed.shape[:2]) for part in (q, k, v))
        return q, k, v

    def _to_keep(
        self, mixed: Tensor, width: int, history: Tensor | None, recording: bool
    ) -> Tensor:
        if recording:
            return mixed
        if self._valid is None or history is not None:
            return mixed[:, -width:]
        return last_tokens(mixed, self._valid, min(width, mixed.shape[1]))

    def _convolve_over_gaps(
        self, layer: Any, mixed: Tensor, valid: Tensor, history: Tensor | None
    ) -> Parts:
        cache, bounds, index = self._cache, self._bounds, layer.layer_idx
        width, numbers = layer.conv_kernel_size, None
        if bounds is not None:
            places = torch.arange(valid.numel(), dtype=bounds.dtype, device=bounds.device)
            numbers = torch.searchsorted(bounds, places, right=True).view(valid.shape)
        if recording := caches.is_recording(cache, index):
            # `crop` drops one of these inputs for each column, and padding has none.
            self._croppable = once(_croppable, valid, is_preceded=history is not None)

        def convolve(rows: Tensor) -> Parts:
            x = rows if bounds is None else rows.flatten(0, 1)
            parts = self._steps.convolve(x, layer.conv1d.weight, layer.conv1d.bias, None, bounds)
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
            heads = self._rule(layer, tokens)
        if self._croppable is not None:
            caches.limit_rollback(self._cache, layer.layer_idx, self._croppable)
        return heads

    def _rule(self, layer: Any, tokens: Tokens) -> Tensor:
        cache, bounds, state, steps = self._cache, self._bounds, self._state, self._steps
        if cache is None:
            tokens = tokens if bounds is None else as_one_row(tokens)
            return steps.delta_rule(tokens, cu_seqlens=bounds)[0]
        index, gates = layer.layer_idx, gate_options(layer)
        trains = steps.on_libraries or gradients.wanted(*tokens, state, layer.A_log, layer.dt_bias)
        if state is None or trains or caches.is_recording(cache, index):
            state = state.clone() if trains and state is not None else state
            heads, states = _scan(steps, tokens, state, caches.states_to_keep(cache, index), trains)
            cache.update_recurrent_state(states, index)
            return heads
        if tokens[0].shape[1] == 1:
            return ops.gated_delta_rule_update(
                *tokens, state, state_v_first=False, state_indices=self._slots, **gates
            )
        return ops.chunk_gated_delta_rule(
            *tokens, states=state, state_v_first=False, has_initial_state=True, **gates
        )[0]


def _has_gaps(valid: Tensor, has_history: bool, is_recording: bool) -> bool:
    """Whether padding may lie between tokens. An accelerator is asked once for all the layers."""
    may_ask = host_reads(valid) or (is_for_all_layers(valid) and valid.shape[1] > 1)
    if not may_ask or is_opaque(valid):
        return True
    return once(has_gaps, valid, is_preceded=has_history, is_followed=has_history or is_recording)


def _croppable(valid: Tensor, is_preceded: bool) -> int | None:
    """How many columns follow the last padding that comes after a token, if any does."""
    late = Layout(pad(valid, (1, 0), value=is_preceded)).late_padding().any(0)
    return int((~late).flip(0).cumprod(0).sum()) if late.any() else None


def _rows(tokens: Tokens, rows: slice) -> Tokens:
    q, k, v, g, beta = (t[:, rows] for t in tokens)
    return q, k, v, g, beta


def _scan(
    steps: Steps, tokens: Tokens, state: Tensor | None, kept: int, trains: bool
) -> tuple[Tensor, Tensor | list[Tensor]]:
    """The output and the final state, or the state after each of the last `kept` tokens too."""
    length = tokens[0].shape[1]
    kept = min(kept, length)
    early = _rows(tokens, slice(length - kept)) if kept else tokens
    heads, final = steps.delta_rule(early, initial_state=state, output_final_state=True)
    if not kept:
        return heads, final
    one_by_one = _with_gradients if trains else _on_a_pool
    rest, states = one_by_one(steps, _rows(tokens, slice(length - kept, None)), final)
    return torch.cat([heads, rest], dim=1), [*([final] if kept < length else []), *states]


def _on_a_pool(steps: Steps, tokens: Tokens, state: Tensor) -> tuple[Tensor, list[Tensor]]:
    batch, length = tokens[0].shape[:2]
    # Each sequence starts from its first slot, and token t's state replaces slot t.
    pool = state.repeat(length, 1, 1, 1)
    slots = torch.arange(length * batch, device=pool.device).view(length, batch).T
    heads = ops.gated_delta_rule_update(
        *tokens, pool, state_v_first=False, state_indices=slots, **steps.options()
    )
    return heads, list(pool.chunk(length))


def _with_gradients(steps: Steps, tokens: Tokens, state: Tensor) -> tuple[Tensor, list[Tensor]]:
    heads, states = [], []
    for t in range(tokens[0].shape[1]):
        # After a rollback, the cache overwrites the state that it returned to.
        token, state = _rows(tokens, slice(t, t + 1)), state.clone()
        head, state = steps.delta_rule(token, initial_state=state, output_final_state=True)
        heads.append(head)
        states.append(state)
    return torch.cat(heads, dim=1), states
