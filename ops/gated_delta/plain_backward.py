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
    q, k, v, g, beta, grad_out = (
        t[:, : bounds[-1]].to(dtype) for t in (q, k, v, g, beta, grad_out)
    )
    decay, strength = gates(g, beta, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    unit_q, unit_k = (l2norm(q), l2norm(k)) if use_qk_l2norm_in_kernel else (q, k)
    shared = (t.repeat_interleave(group, 2) for t in (unit_q, unit_k))
    tokens = [*shared, v, decay[..., None], strength[..., None], scale * grad_out]

    def k_first(state: Tensor | None) -> Tensor:
        if state is None:
            return v.new_zeros(()).expand(count, v.shape[2], q.shape[3], v.shape[3])
        return (state.mT if state_v_first else state).to(dtype)

    states = k_first(initial_state), k_first(None if state_dtype is None else grad_final_state)
    with without_autocast(v):
        *per_token, d_state = _of_sequences(tokens, states, None if cu_seqlens is None else bounds)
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
    return pad(tokens, (0, 0) * (tokens.ndim - 2) + (0, length - tokens.shape[1]))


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
        return [*map(torch.zeros_like, tokens[:5]), d_state]
    # [chunks, B, H, _CHUNK, *]. A token of zeros leaves the state as it is.
    q, k, v, g, beta, d_out = (
        torch.unflatten(_padded(t, chunks * _CHUNK), 1, (chunks, _CHUNK)).permute(1, 0, 3, 2, 4)
        for t in tokens
    )
    between = g.expand(*g.shape[:-1], _CHUNK).tril(-1).cumsum(-2).exp().tril()
    since, until = g.cumsum(-2).exp(), between[..., -1, :, None]
    whole = since[..., -1:, :]
    qk, kk = between * (q @ k.mT), (between * (k @ k.mT)).tril(-1)
    identity = torch.eye(_CHUNK, dtype=k.dtype, device=k.device)
    inverse = torch.linalg.solve_triangular(beta * kk, identity, upper=False, unitriangular=True)

    forward = []
    for n in range(chunks):
        missing = v[n] - since[n] * (k[n] @ state)
        u = inverse[n] @ (beta[n] * missing)
        forward.append((state, missing, u))
        state = whole[n] * state + k[n].mT @ (until[n] * u)
    state, missing, u = map(torch.stack, zip(*forward, strict=True))

    backward, attended, read = [], qk.mT @ d_out, since * d_out
    for n in reversed(range(chunks)):
        d_u = inverse[n].mT @ (until[n] * (k[n] @ d_state) + attended[n])
        backward.append((d_state, d_u))
        d_state = whole[n] * d_state + q[n].mT @ read[n] - k[n].mT @ (since[n] * beta[n] * d_u)
    d_next, d_u = map(torch.stack, zip(*backward[::-1], strict=True))

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-1, keepdim=True)

    d_v = beta * d_u
    d_qk, d_kk = d_out @ u.mT, -d_v @ u.mT
    q_reads, k_reads, k_writes = read @ state.mT, -since * d_v @ state.mT, until * u @ d_next.mT
    q_pairs, k_pairs = between * d_qk, (between * d_kk).tril(-1)
    d_q = q_reads + q_pairs @ k
    d_k = k_reads + k_writes + q_pairs.mT @ q + (k_pairs + k_pairs.mT) @ k
    d_g = (
        _from_the_end(dot(q, q_reads) + dot(k, k_reads))
        + (_from_the_end(d_qk * qk + d_kk * kk) + dot(k, k_writes).mT).tril(-1).sum(-1, True)
        + whole * (state * d_next).sum((-2, -1), keepdim=True)
    )
    per_token = d_q, d_k, d_v, d_g, dot(d_u, missing - kk @ u)
    return [*(t.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length] for t in per_token), d_state]


def _from_the_end(rows: Tensor) -> Tensor:
    return rows.flip(-2).cumsum(-2).flip(-2)
