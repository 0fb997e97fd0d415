"""The chunked gated delta rule in plain torch: the fair baseline, which a token loop is not."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_CHUNK = 64


def chunked_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """One sequence from a zero state. q and k are [T, Hk, K], and v is [T, Hv, V]."""
    tokens, heads, dtype = v.shape[0], v.shape[1], v.dtype

    def in_chunks(x: Tensor) -> Tensor:
        x = pad(
            x.float().repeat_interleave(heads // x.shape[1], 1), (0, 0, 0, 0, 0, -tokens % _CHUNK)
        )
        return x.view(-1, _CHUNK, *x.shape[1:]).transpose(1, 2).contiguous()

    q, k, v, g, beta = map(in_chunks, (q, k, v, g[..., None], beta[..., None]))
    q, g = q * q.shape[-1] ** -0.5, g.cumsum(2)
    decay = (g - g.mT).tril().exp().tril()
    inverse = torch.linalg.solve_triangular(
        beta * decay * (k @ k.mT), torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )
    u, w, attend = inverse @ v, inverse @ (k * g.exp()), decay * (q @ k.mT)
    q, k, last = q * g.exp(), k * (g[:, :, -1:] - g).exp(), g[:, :, -1:].exp()

    state = v.new_zeros(heads, k.shape[-1], v.shape[-1])
    for c in range(len(v)):
        delta = u[c] - w[c] @ state
        v[c] = q[c] @ state + attend[c] @ delta
        state = last[c] * state + k[c].mT @ delta
    return v.transpose(1, 2).flatten(0, 1)[:tokens].to(dtype)
