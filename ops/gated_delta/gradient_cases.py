"""Accuracy cases for the chunked delta rule's backward pass."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..runtime.gating.backward_trial import Arguments, gradient_case, gradient_trial
from ..runtime.gating.case import BF16, DTYPE_NAMES, FP32, Case, Trial, placed
from ..runtime.pytorch.plain import l2norm, sequence_rows
from . import chunk_gated_delta_rule
from .cases import RAW_GATES, Delta
from .reference import gates


def recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    state_v_first: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    **_: object,
) -> tuple[Tensor, Tensor]:
    """The delta rule's reference without its writes in place, which autograd cannot follow."""
    shape, sequences = v.shape, sequence_rows(cu_seqlens, *v.shape[:2])
    g, beta = gates(g, beta, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    q, k = (l2norm(q), l2norm(k)) if use_qk_l2norm_in_kernel else (q, k)
    q, k = (t.repeat_interleave(shape[2] // t.shape[2], 2) for t in (q, k))
    columns = q, k, v, g.exp()[..., None], beta[..., None]
    tokens = list(zip(*(t.flatten(0, 1)[:, :, None] for t in columns), strict=True))
    outs, finals = list(0 * v.flatten(0, 1)), []
    for n, rows in enumerate(sequences):
        state = v.new_zeros(shape[2], q.shape[3], shape[3])
        if initial_state is not None:
            state = initial_state[n].mT if state_v_first else initial_state[n]
        for t in range(rows.start, rows.stop):
            query, key, value, decay, strength = tokens[t]
            state = decay * state
            state = state.addcmul(key.mT, strength * (value - key @ state))
            outs[t] = (query @ state)[:, 0]
        finals.append(state.mT if state_v_first else state)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return scale * torch.stack(outs).view(shape), torch.stack(finals)


def _delta(delta: Delta, overrides: dict[str, float], final: bool) -> Trial:
    arguments: Arguments = dict(zip(("q", "k", "v", "g", "beta"), delta.draw_tokens(), strict=True))
    for name, value in overrides.items():
        arguments[name] = torch.full_like(arguments[name], value)
    states, options = delta.draw_states()
    arguments |= options | {"output_final_state": final, "state_dtype": delta.state_dtype}
    if delta.states == "initial":
        arguments["initial_state"] = states
    weights = [torch.randn_like(arguments["v"]), torch.randn_like(states)][: 1 + final]
    layouts = dict.fromkeys("qkv", lambda t, device: placed(t, device, delta.layout, 1))
    return gradient_trial(chunk_gated_delta_rule, recurrence, arguments, weights, layouts)


def cases() -> Iterator[Case]:
    def named(
        name: str, delta: Delta, *, final: bool = True, large: bool = False, **overrides: float
    ) -> Case:
        return gradient_case(
            delta.named(name, large=large), partial(_delta, delta, overrides, final)
        )

    small = Delta((70,), key_size=40, value_size=24)
    for dtype, name in DTYPE_NAMES.items():
        qwen = Delta((70,), dtype=dtype, l2norm=True, raw=RAW_GATES[:4], states="none")
        yield named(f"{name}-qwen", qwen, final=False)
        delta = replace(small, dtype=dtype)
        packed = replace(delta, lengths=(33, 0, 1, 64, 7), unused_rows=5, key_heads=2, heads=6)
        yield named(f"{name}-packed", replace(packed, raw=RAW_GATES, l2norm=True))
        yield named(f"{name}-fast", replace(delta, gates="fast", scale=0.3, v_first=True))
        yield named(f"{name}-extreme", replace(delta, gates="extreme"))
        yield named(f"{name}-identical-keys", replace(delta, gates="identical-keys"))
    small = replace(small, dtype=FP32)
    # Gradients of about e^-20 must not drown in the rounding of larger terms.
    for g, beta in ((-316, 0.5), (-20, 0.5), (0, 0), (0, 2)):
        yield named(f"g{g}-beta{beta}", small, g=g, beta=beta)
    for key_size, value_size in ((1, 9), (8, 1), (33, 65), (256, 256)):
        sized = replace(small, lengths=(37,), key_size=key_size, value_size=value_size)
        yield named(f"size-{key_size}x{value_size}", sized)
    for layout in ("sliced", "unaligned"):
        yield named(layout, replace(small, layout=layout, lengths=(20, 20), batched=True))
    yield named("bf16-state", replace(small, dtype=BF16, state_dtype=BF16, v_first=True))
    yield named("faint-keys", replace(small, l2norm=True, key_magnitude=1e-4))
    # So many heads to a key that the CPU recomputes their states in several segments.
    yield named("segments", replace(small, lengths=(330,), heads=24, key_size=64, value_size=64))
    yield named("large/2100-tokens", Delta((2100,), dtype=FP32, l2norm=True), large=True)
