"""Accuracy cases for the backward passes, against autograd through the definitions in float64."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from prefillkit import ops
from prefillkit.ops import gated_norm
from prefillkit.ops.gated_delta.reference import gates
from prefillkit.ops.runtime.pytorch.reference import l2norm, sequence_rows

from . import case
from .case import BF16, DTYPE_NAMES, FP16, FP32, Case, Mismatch, Trial, placed
from .gated_delta import RAW_GATES, Delta
from .gated_norm import Norm

#: The relative L2 error of each gradient.
TOLERANCE = {BF16: 2e-2, FP16: 3e-3, FP32: 1e-4}

Arguments = dict[str, Any]
Function = Callable[..., Any]


def gradients_of(
    function: Function, arguments: Arguments, weights: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Those of every float argument, where `weights` are those of the first results."""
    floats = (n for n, t in arguments.items() if torch.is_tensor(t) and t.is_floating_point())
    leaves = {name: arguments[name].detach().requires_grad_() for name in floats}
    with torch.enable_grad():
        results = function(**arguments | leaves)
        results = (results if isinstance(results, tuple) else [results])[: len(weights)]
        given = [weight.to(result) for weight, result in zip(weights, results, strict=True)]
        found = torch.autograd.grad(results, [*leaves.values()], given, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def _trial(
    function: Function,
    definition: Function,
    arguments: Arguments,
    weights: Sequence[Tensor],
    layouts: dict[str, Callable[[Tensor, torch.device], Tensor]],
) -> Trial:
    """Rows past the last sequence hold NaN in `arguments`, and must get zeros."""
    wide = {
        name: t.double().nan_to_num() if torch.is_tensor(t) and t.is_floating_point() else t
        for name, t in arguments.items()
    }
    exact = gradients_of(definition, wide, weights)

    def trial(device: torch.device) -> float:
        given = case.on_device(arguments, device)
        given |= {name: place(arguments[name], device) for name, place in layouts.items()}
        shares = []
        for name, actual in gradients_of(function, given, weights).items():
            if actual.cpu()[arguments[name].isnan()].any():
                raise Mismatch(f"{name} has a gradient past the last sequence, expected zeros")
            error, size = (actual.cpu() - exact[name]).norm(), exact[name].norm()
            # What is stored in 16 bits is rounded so, whatever the activations are.
            tolerance = max(TOLERANCE[weights[0].dtype], TOLERANCE[actual.dtype])
            least = torch.finfo(actual.dtype).smallest_normal
            shares.append(error / (tolerance * size + least))
        return case.worst(*shares)

    return trial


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
    return _trial(ops.chunk_gated_delta_rule, recurrence, arguments, weights, layouts)


def _delta_cases() -> Iterator[Case]:
    def named(
        name: str, delta: Delta, *, final: bool = True, large: bool = False, **overrides: float
    ) -> Case:
        return _named(delta.named(name, large=large), partial(_delta, delta, overrides, final))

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


def _conv(
    lengths: Sequence[int],
    dtype: torch.dtype,
    dims: tuple[int, int, int, int] = (128, 128, 256, 128),
    width: int = 4,
    *,
    packed: bool = True,
    extras: bool = True,
    layout: str = "dense",
) -> Trial:
    channels, used = sum(dims[:3]), sum(lengths)
    x = torch.randn((used + 3, channels) if packed else (len(lengths), lengths[0], channels))
    arguments: Arguments = dict(zip(("q_dim", "k_dim", "v_dim", "head_dim"), dims, strict=True))
    if packed:
        x[used:], arguments["cu_seqlens"] = torch.nan, case.bounds(lengths)
    arguments |= {"x": x.to(dtype), "weight": torch.randn(channels, 1, width).to(dtype)}
    if extras:
        history = torch.randn(len(lengths), channels, width - 1).to(dtype)
        arguments |= {"bias": torch.randn(channels), "initial_states": history}
    weights = [torch.randn(*x.shape[:-1], n // dims[3], dims[3]).to(dtype) for n in dims[:3]]
    layouts = {"x": lambda t, device: placed(t, device, layout, t.ndim - 2)}
    definition = ops.reference.causal_conv1d_qkv
    return _trial(ops.causal_conv1d_qkv, definition, arguments, weights, layouts)


def _conv_cases() -> Iterator[Case]:
    def named(
        name: str, lengths: Sequence[int], dtype: torch.dtype, *sizes: Any, **options: Any
    ) -> Case:
        dims = sizes[0] if sizes else (128, 128, 256, 128)
        build = partial(_conv, lengths, dtype, *sizes, **options)
        needs, cost = case.features(dtype, dims[3]), sum(lengths) * sum(dims[:3])
        forward = Case(f"conv/{name}", "causal_conv1d_qkv", cost, needs, build, "large" in name)
        return _named(forward, build)

    # Sequences end on, before and after the CPU's tiles and tasks.
    ragged = [b - a for a, b in pairwise((0, 0, 1, 3, 35, 255, 256, 256, 258, 300, 300))]
    for dtype, name in DTYPE_NAMES.items():
        yield named(f"{name}-packed", ragged, dtype)
        yield named(f"{name}-batched", (41, 41), dtype, packed=False, extras=False)
    for dims, width in product(((10, 5, 15, 5), (0, 0, 1100, 100), (300, 300, 0, 300)), (2, 3)):
        yield named(f"{'-'.join(map(str, dims))}-w{width}", (1, 270, 0, 2), FP32, dims, width)
    for layout in ("sliced", "unaligned", "transposed"):
        yield named(layout, (9, 30), BF16, layout=layout)
    yield named("large/0.8B", (2048,), FP32, (2048, 2048, 2048, 128), packed=False)


def _norm(norm: Norm) -> Trial:
    x, weight, gate = norm.draw()
    arguments = {
        "x": x,
        "weight": weight if norm.normalises else None,
        "gate": gate if norm.gates else None,
        "eps": norm.eps,
        "weight_offset": norm.weight_offset,
    }
    layouts = {"x": lambda t, device: placed(t, device, norm.layout)}
    definition = gated_norm.reference.gated_norm
    return _trial(gated_norm.gated_norm, definition, arguments, [torch.randn_like(x)], layouts)


def _norm_cases() -> Iterator[Case]:
    norms = {layout: Norm(layout=layout) for layout in ("sliced", "unaligned")}
    norms["faint"] = Norm(dtype=FP32, values="faint")
    for (dtype, name), shape in product(DTYPE_NAMES.items(), ((2, 3, 33), (701, 128), (9, 5120))):
        size = f"{name}-{'x'.join(map(str, shape))}"
        norms[f"gated-{size}"] = Norm(shape, dtype, weight_offset=0.0)
        norms[f"rms-{size}"] = Norm(shape, dtype, gates=False, weight_dtype=FP32, eps=2.0)
        norms[f"mlp-{size}"] = Norm(shape, dtype, normalises=False)
    for name, norm in norms.items():
        yield _named(norm.named(name), partial(_norm, norm))


def _named(forward: Case, build: Callable[[], Trial]) -> Case:
    """A backend must have the gradients of every call that it serves, if only in plain torch."""
    name, operator = f"gradients/{forward.name}", f"{forward.operator}_backward"
    return replace(forward, name=name, operator=operator, build=build)


def cases() -> Iterator[Case]:
    yield from _delta_cases()
    yield from _conv_cases()
    yield from _norm_cases()
