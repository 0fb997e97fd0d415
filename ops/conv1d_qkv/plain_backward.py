"""The convolution's gradients in plain torch, for a backend without a backward kernel.

Each sequence's history is laid in front of its tokens, so one pass serves a packed batch.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from ..runtime.pytorch.plain import as_list, compute_dtype, l2norm_gradient, silu_slope
from .native import L2NORM, SILU


def conv1d_qkv_gradients(
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    x: Tensor,
    weight: Tensor,
    q_dim: int,
    k_dim: int,
    head_dim: int,
    flags: int,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    out_dtype: torch.dtype,
    initial_states: Tensor | None,
) -> list[Tensor | None]:
    """Those of x, weight, bias and initial_states."""
    (batch, length, channels), past = x.shape, weight.shape[1] - 1
    dtype, taps = compute_dtype(x), weight.to(compute_dtype(x))
    bounds = [n * length for n in range(batch + 1)] if cu_seqlens is None else as_list(cu_seqlens)
    used, count = bounds[-1], len(bounds) - 1
    edges = torch.tensor(bounds, device=x.device)
    rows = torch.arange(used, device=x.device)
    # Where each token's window starts, and where each sequence's history lies.
    windows = rows + past * torch.searchsorted(edges[1:], rows, right=True)
    starts = edges[:-1] + past * torch.arange(count, device=x.device)
    histories = (starts[:, None] + torch.arange(past, device=x.device)).flatten()

    blank = x.new_zeros(used + past * count, channels, dtype=dtype)
    laid = blank.index_copy(0, windows + past, x.flatten(0, 1)[:used].to(dtype))
    if initial_states is not None:
        laid = laid.index_copy(0, histories, initial_states.mT.flatten(0, 1).to(dtype))
    c = x.new_zeros((), dtype=dtype) if bias is None else bias.to(dtype)
    for tap in range(past + 1):
        c = c + laid[windows + tap] * taps[:, tap]

    grad = torch.cat([t.to(dtype) for t in (grad_q, grad_k, grad_v)], 2).flatten(0, 1)[:used]
    if flags & L2NORM:
        normalised = q_dim + k_dim
        y, grad_y = (
            torch.unflatten(t[:, :normalised], 1, (normalised // head_dim, head_dim))
            for t in (silu(c) if flags & SILU else c, grad)
        )
        grad = torch.cat([l2norm_gradient(y, grad_y).flatten(1), grad[:, normalised:]], 1)
    if flags & SILU:
        grad = grad * silu_slope(c)

    d_laid = blank
    for tap in range(past + 1):
        d_laid = d_laid.index_add(0, windows + tap, grad * taps[:, tap])
    return [
        pad(d_laid[windows + past], (0, 0, 0, batch * length - used)).view(x.shape),
        torch.stack([(grad * laid[windows + tap]).sum(0) for tap in range(past + 1)], 1),
        None if bias is None else grad.sum(0),
        None if initial_states is None else d_laid[histories].view(count, past, channels).mT,
    ]
