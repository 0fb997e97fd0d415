"""The chunked rule's gradients in plain torch, for a backend without a backward kernel.

cpu/backward_math.h has the formulas. Nothing is written in place, so autograd can follow them.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..runtime.pytorch.plain import (
    as_list,
    compute_dtype,
    l2norm,
    l2norm_gradient,
    without_autocast,
)
from .reference import gates

_CHUNK = 64


def chunk_gradients(
    grad_out: Tensor,
    grad_final_state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    initial_state: Tensor | None,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: Tensor | None,
    state_v_first: bool,
    state_dtype: torch.dtype | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
) -> list[Tensor | None]:
    """Those of q, k, v, g, beta, initial_state, A_log and dt_bias."""
    dtype, length, group = compute_dtype(v), v.shape[1], v.shape[2] // q.shape[2]
    bounds = [0, length] if cu_seqlens is None else as_list(cu_seqlens)
    count = q.shape[0] if cu_seqlens is None else len(bounds) - 1
    # Later rows may hold anything.
    q, k, g, beta = (t[:, : bounds[-1]].to(dtype) for t in (q, k, g, beta))
    v, grad_out = v[:, : bounds[-1]], grad_out[:, : bounds[-1]]
    decay, strength = gates(g, beta, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    unit_q, unit_k = (l2norm(q), l2norm(k)) if use_qk_l2norm_in_kernel else (q, k)
    shared = (t.repeat_interleave(group, 2) for t in (unit_q, unit_k))
    tokens = [*shared, v, decay[..., None], strength[..., None], scale * grad_out.to(dtype)]

    def k_first(state: Tensor | None) -> Tensor:
        if state is None:
            return q.new_zeros(()).expand(count, v.shape[2], q.shape[3], v.shape[3])
        return (state.mT if state_v_first else state).to(dtype)

    states = k_first(initial_state), k_first(None if state_dtype is None else grad_final_state)
    with without_autocast(v):
        *per_token, d_state = _of_sequences(tokens, states, None if cu_seqlens is None else bounds)
    del tokens, unit_q, unit_k
    d_q, d_k = (torch.unflatten(t, 2, (q.shape[2], group)).sum(3) for t in per_token[:2])
    d_v, d_g, d_beta = per_token[2], per_token[3][..., 0], per_token[4][..., 0]

    if use_qk_l2norm_in_kernel:
        d_q, d_k = l2norm_gradient(q, d_q), l2norm_gradient(k, d_k)
    d_rate = None
    if A_log is not None:
        d_rate = (d_g * decay).sum((0, 1))
        d_g = -d_g * A_log.to(dtype).exp() * (g if dt_bias is None else g + dt_bias).sigmoid()
    if use_beta_sigmoid_in_kernel:
        d_beta = d_beta * strength * (-beta).sigmoid()
    return [
        *(_padded(t, length) for t in (d_q, d_k, d_v, d_g, d_beta)),
        None if initial_state is None else d_state.mT if state_v_first else d_state,
        d_rate,
        None if dt_bias is None else d_g.sum((0, 1)),
    ]


def _padded(tokens: Tensor, length: int) -> Tensor:
    missing = length - tokens.shape[1]
    return pad(tokens, (0, 0) * (tokens.ndim - 2) + (0, missing)) if missing else tokens


def _of_sequences(
    tokens: list[Tensor], states: tuple[Tensor, Tensor], bounds: list[int] | None
) -> list[Tensor]:
    if bounds is None or len(bounds) == 1:
        return _of_batch(tokens, *states)
    each = [
        _of_batch([t[:, bounds[n] : bounds[n + 1]] for t in tokens], *(s[n, None] for s in states))
        for n in range(len(bounds) - 1)
    ]
    *per_token, d_states = zip(*each, strict=True)
    return [*(torch.cat(parts, 1) for parts in per_token), torch.cat(d_states)]


def _of_batch(tokens: list[Tensor], state: Tensor, d_state: Tensor) -> list[Tensor]:
    """The gradients of [B, T, H, *] q, k, v, g and beta, given the output's, and the state's."""
    length = tokens[0].shape[1]
    if not (chunks := -(-length // _CHUNK)):
        return [*(state.new_zeros(t.shape) for t in tokens[:5]), d_state]
    # [chunks, B, H, _CHUNK, *]. A token of zeros leaves the state as it is.
    q, k, v, g, beta, d_out = (
        torch.unflatten(_padded(t, chunks * _CHUNK), 1, (chunks, _CHUNK))
        .permute(1, 0, 3, 2, 4)
        .contiguous()
        .to(state.dtype)
        for t in tokens
    )
    between = g.expand(*g.shape[:-1], _CHUNK).tril(-1).cumsum(-2).exp().tril()
    since, until = g.cumsum(-2).exp(), between[..., -1, :, None]
    whole = since[..., -1:, :]
    qk, kk = between * (q @ k.mT), (between * (k @ k.mT)).tril(-1)
    identity = torch.eye(_CHUNK, dtype=k.dtype, device=k.device)
    inverse = torch.linalg.solve_triangular(beta * kk, identity, upper=False, unitriangular=True)

    # A chunk takes a state S to `transition @ S + offset`, and its gradient back by the transpose.
    # So the two loops over the chunks take one matmul a step, which on an accelerator is a launch.
    keys, writers = inverse @ (beta * since * k), (until * k).mT
    transition = whole * torch.eye(k.shape[-1], dtype=k.dtype, device=k.device) - writers @ keys
    state, _ = _scan(transition, writers @ (inverse @ (beta * v)), state)
    attended, read = qk.mT @ d_out, since * d_out
    d_next, d_state = _scan(transition.mT, q.mT @ read - keys.mT @ attended, d_state, reverse=True)
    del keys, writers, transition

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-1, keepdim=True)

    missing = v - since * (k @ state)
    u, d_u = inverse @ (beta * missing), inverse.mT @ (until * (k @ d_next) + attended)
    d_v, d_beta = beta * d_u, dot(d_u, missing - kk @ u)
    del inverse, attended, missing, d_u
    d_whole = whole * (state * d_next).sum((-2, -1), keepdim=True)
    d_qk, d_kk = d_out @ u.mT, -d_v @ u.mT
    q_reads, k_reads, k_writes = read @ state.mT, -since * d_v @ state.mT, until * u @ d_next.mT
    del state, d_next, read, u
    d_g = (
        _from_the_end(dot(q, q_reads) + dot(k, k_reads))
        + (_from_the_end(d_qk * qk + d_kk * kk) + dot(k, k_writes).mT).tril(-1).sum(-1, True)
        + d_whole
    )
    q_pairs, k_pairs = between * d_qk, (between * d_kk).tril(-1)
    del qk, kk, d_qk, d_kk
    d_q = q_reads + q_pairs @ k
    d_k = k_reads + k_writes + q_pairs.mT @ q + (k_pairs + k_pairs.mT) @ k
    del q_reads, k_reads, k_writes
    per_token = d_q, d_k, d_v, d_g, d_beta
    return [*(t.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length] for t in per_token), d_state]


def _scan(
    transitions: Tensor, offsets: Tensor, state: Tensor, reverse: bool = False
) -> tuple[Tensor, Tensor]:
    """The state that enters each chunk, and the one that leaves the last."""
    order, states = slice(None, None, -1 if reverse else 1), [state.flatten(0, 1)]
    steps = (each.flatten(1, 2).unbind()[order] for each in (transitions, offsets))
    for transition, offset in zip(*steps, strict=True):
        states.append(torch.baddbmm(offset, transition, states[-1]))
    return torch.stack(states[:-1][order]).view(offsets.shape), states[-1].view(state.shape)


def _from_the_end(rows: Tensor) -> Tensor:
    return rows.flip(-2).cumsum(-2).flip(-2)
