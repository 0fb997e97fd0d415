"""flash-linear-attention's gated delta rule."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..models import libraries
from ..models.backends import runs_cpu_kernels
from ..ops.gated_delta import arguments, reference
from ..ops.runtime.pytorch import checks, gradients, indices
from ..ops.runtime.pytorch.checks import FLOATS, Flags, Indices
from ..ops.runtime.pytorch.plain import l2norm, sequence_rows

#: From this many tokens a sequence, the chunked kernel is the faster one.
_CHUNKED_FROM = 8
_CHUNK_SIZES = (16, 32, 64)
_NO_BACKWARD = "this function is forward-only; use chunk_gated_delta_rule, or torch.no_grad()"
_GATE_OPTIONS = (
    "use_gate_in_kernel",
    "A_log",
    "dt_bias",
    "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval",
)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool | None = None,
    cu_seqlens: Indices | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    chunk_size: int = 64,
    transpose_state_layout: bool | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    state_dtype: torch.dtype = torch.float32,
    states: Tensor | None = None,
    state_indices: Indices | None = None,
    has_initial_state: Flags | None = None,
    pad_slot_id: int = -1,
) -> Any:
    """flash-linear-attention's function of this name. The last five arguments are `ops`' own.

    `cu_seqlens_cpu`, `chunk_indices`, `disable_recompute`, `use_graph` and `max_num_seqs` tell its
    kernels how to schedule their work, and ours need none of them.
    """
    if cp_context is not None:
        raise ValueError(
            "cp_context was given, but it belongs to flash-linear-attention's own exchange; "
            "use prefillkit.distributed.cp_chunk_gated_delta_rule"
        )
    if chunk_size not in _CHUNK_SIZES:
        raise ValueError(f"chunk_size is {chunk_size!r}, expected 16, 32 or 64")
    if cu_seqlens is None:
        checks.refuse_without("cu_seqlens", cu_seqlens_cpu=cu_seqlens_cpu)
    checks.check_bool("return_intermediate_states", return_intermediate_states)
    if return_intermediate_states and states is not None:
        raise ValueError("return_intermediate_states is set, expected initial_state and no states")
    options: dict[str, Any] = {
        "scale": scale,
        "use_qk_l2norm_in_kernel": bool(use_qk_l2norm_in_kernel),
        **_gate_options(
            use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval
        ),
        "state_v_first": _layout(state_v_first, transpose_state_layout),
    }
    given, (q, k, v) = v, _in_one_dtype(q, k, v)
    tokens: dict[str, Any] = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    call = {
        **tokens,
        **options,
        "initial_state": initial_state,
        "output_final_state": bool(output_final_state),
    }
    pool = states, state_indices, has_initial_state
    if all(each is None for each in pool) and state_dtype == torch.float32 and _suits_library(call):
        bounds, _ = checks.as_sequences(cu_seqlens, len(q), q.device)
        out, final_state = libraries.chunk_gated_delta_rule(**call, cu_seqlens=bounds)
    else:
        out, final_state = ops.chunk_gated_delta_rule(
            **call,
            cu_seqlens=cu_seqlens,
            state_dtype=state_dtype,
            states=states,
            state_indices=state_indices,
            has_initial_state=has_initial_state,
            pad_slot_id=pad_slot_id,
        )
    results = out if v is given else out.to(given.dtype), final_state
    if not return_intermediate_states:
        return results
    return *results, _states_before_chunks(tokens, initial_state, cu_seqlens, chunk_size, options)


def _suits_library(call: dict[str, Any]) -> bool:
    """Whether the call needs a backward kernel that only flash-linear-attention has."""
    if not isinstance(q := call["q"], Tensor) or runs_cpu_kernels(q):
        return False
    tensors = (each for each in call.values() if isinstance(each, Tensor))
    if not gradients.wanted(*tensors) or libraries.delta_rule_on(q.device) is None:
        return False
    tokens = (call[name] for name in ("q", "k", "v", "g", "beta", "scale"))
    arguments.checked_tokens(*tokens, call["use_qk_l2norm_in_kernel"])  # type: ignore[call-arg]
    arguments.checked_gates(call["v"], *map(call.get, _GATE_OPTIONS))  # type: ignore[arg-type]
    return True


def _in_one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The kernels take one dtype, and only fp32 holds all the others."""
    dtypes = {getattr(t, "dtype", None) for t in (q, k, v)}
    if len(dtypes) > 1 and dtypes <= set(FLOATS):
        return q.float(), k.float(), v.float()
    return q, k, v


def _gate_options(*given: Any) -> dict[str, Any]:
    """As flash-linear-attention reads them: flags by truth, and the tensors flat, if at all."""
    uses_gate, A_log, dt_bias, uses_sigmoid, doubles = given
    tensors = (A_log, dt_bias) if uses_gate else (None, None)
    per_head = (t.flatten() if isinstance(t, Tensor) else t for t in tensors)
    values = bool(uses_gate), *per_head, bool(uses_sigmoid), bool(doubles)
    return dict(zip(_GATE_OPTIONS, values, strict=True))


def _layout(state_v_first: bool | None, transpose_state_layout: bool | None) -> bool | None:
    if transpose_state_layout is None:
        return state_v_first
    if state_v_first:
        raise ValueError("state_v_first came with its old name, transpose_state_layout")
    return transpose_state_layout


def _states_before_chunks(
    tokens: dict[str, Tensor],
    initial_state: Tensor | None,
    cu_seqlens: Indices | None,
    chunk_size: int,
    options: dict[str, Any],
) -> Tensor:
    """[B, chunks, Hv, K, V] in k's dtype. The kernels keep no such states, so this is a rerun."""
    q, v = tokens["q"], tokens["v"]
    shape = arguments.state_shape(q, v, options["state_v_first"])
    sequences = sequence_rows(cu_seqlens, *q.shape[:2])
    starts = [range(rows.start, rows.stop, chunk_size) for rows in sequences]
    states = q.new_zeros(sum(map(len, starts)), *shape)
    flat, place = {name: t.flatten(0, 1)[None] for name, t in tokens.items()}, 0
    options = options | {"output_final_state": True}
    for n, firsts in enumerate(starts):
        state = None if initial_state is None else initial_state[n : n + 1]
        if firsts and state is not None:
            states[place] = state[0]
        for later, (first, end) in enumerate(pairwise(firsts), place + 1):
            chunk: dict[str, Any] = {name: t[:, first:end] for name, t in flat.items()}
            _, state = ops.chunk_gated_delta_rule(**chunk, initial_state=state, **options)
            assert state is not None
            states[later] = state[0]
        place += len(firsts)
    return states.view(len(q), len(states) // max(len(q), 1), *shape)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool | None = None,
) -> tuple[Tensor, Tensor | None]:
    """flash-linear-attention's function of this name. `initial_state` is not modified."""
    if torch.is_grad_enabled():
        checks.refuse_gradients(_NO_BACKWARD, q=q, k=k, v=v, g=g, gk=gk, gv=gv, beta=beta)
        checks.refuse_gradients(_NO_BACKWARD, initial_state=initial_state)
        if use_gate_in_kernel:
            checks.refuse_gradients(_NO_BACKWARD, A_log=A_log, dt_bias=dt_bias)
    checks.check_tensor("q", q, FLOATS, None, ("B", "T", "Hk", "K"))
    checks.check_tensor("v", v, FLOATS, q.device, ("B", "T", "Hv", "V"))
    if g is None:
        if use_gate_in_kernel:
            raise ValueError("use_gate_in_kernel is set, so g and A_log are expected")
        g = v.new_zeros(v.shape[:3], dtype=torch.float32)
    if beta is None:
        beta = v.new_ones(v.shape[:3])

    dtype, (q, k, v) = v.dtype, _in_one_dtype(q, k, v)
    v_first = _layout(state_v_first, transpose_state_layout)
    bounds, count = checks.as_sequences(cu_seqlens, q.shape[0], q.device)
    shape = (count, *arguments.state_shape(q, v, v_first))
    if initial_state is None:
        states = v.new_zeros(shape, dtype=torch.float32)
    else:
        checks.check_tensor("initial_state", initial_state, FLOATS, q.device, shape)
        states = initial_state.to(torch.float32, copy=True)
    options: dict[str, Any] = {
        "states": states,
        "state_v_first": v_first,
        "cu_seqlens": bounds,
        "scale": scale,
        "use_qk_l2norm_in_kernel": bool(use_qk_l2norm_in_kernel),
        **_gate_options(
            use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval
        ),
    }
    if gk is not None or gv is not None or (isinstance(beta, Tensor) and beta.ndim == 4):
        out = _with_channel_gates(q, k, v, g, gk, gv, beta, options)
    elif q.shape[0] * q.shape[1] >= _CHUNKED_FROM * count:
        out, _ = ops.chunk_gated_delta_rule(q, k, v, g, beta, has_initial_state=True, **options)
    else:
        out = ops.gated_delta_rule_update(q, k, v, g, beta, **options)
    return out.to(dtype), states if output_final_state else None


def _with_channel_gates(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    gk: Tensor | None,
    gv: Tensor | None,
    beta: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """A decay or a beta for each channel, which the kernels lack: plain torch, token by token."""
    normalises, v_first = options["use_qk_l2norm_in_kernel"], options["state_v_first"]
    scale = arguments.checked_tokens(q, k, v, g, g, options["scale"], normalises)["scale"]
    gates = arguments.checked_gates(v, *(options[name] for name in _GATE_OPTIONS))
    indices.check_bounds(options["cu_seqlens"], q.shape[1])
    heads = tuple(v.shape[:3])
    checks.check_tensor("beta", beta, FLOATS, v.device, heads, tuple(v.shape))
    for name, gate, size in (("gk", gk, q.shape[3]), ("gv", gv, v.shape[3])):
        if gate is not None:
            checks.check_tensor(name, gate, FLOATS, v.device, (*heads, size))

    g, beta = reference.gates(g, beta, **gates)
    shape, dtype, sequences = v.shape, v.dtype, sequence_rows(options["cu_seqlens"], *q.shape[:2])
    row_decay = g[..., None].float() if gk is None else g[..., None].float() + gk
    column_decay = torch.zeros_like(row_decay[..., :1]) if gv is None else gv
    q, k, v, beta, row_decay, column_decay = (
        t.flatten(0, 1).float()[:, :, None]
        for t in (q, k, v, beta if beta.ndim == 4 else beta[..., None], row_decay, column_decay)
    )
    if normalises:
        q, k = l2norm(q), l2norm(k)
    q, k = (t.repeat_interleave(v.shape[1] // t.shape[1], 1) for t in (q * scale, k))
    states = options["states"].mT if v_first else options["states"]
    out = torch.zeros_like(v)
    with torch.autocast(v.device.type, enabled=False):
        for state, rows in zip(states, sequences, strict=True):
            for t in range(rows.start, rows.stop):
                state *= row_decay[t].mT.exp() * column_decay[t].exp()
                state.addcmul_(k[t].mT, beta[t] * (v[t] - k[t] @ state))
                out[t] = q[t] @ state
    return out.reshape(shape).to(dtype)
