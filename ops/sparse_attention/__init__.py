"""DeepSeek-V4's attention: a window of rows, chosen compressed entries, and a sink."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..runtime.pytorch import checks
from ..runtime.pytorch.checks import ANY_FLOATS, FLOATS, Indices
from ..runtime.pytorch.replay import replayed
from . import native

_MAX_HEAD_SIZE = 512


@replayed
def sparse_attention(
    q: Tensor,
    kv: Tensor,
    window: Indices,
    sinks: Tensor,
    *,
    scale: float | None = None,
    entries: Tensor | None = None,
    indices: Indices | None = None,
    entry_range: Indices | None = None,
    kv_valid: Tensor | Sequence[bool] | None = None,
) -> Tensor:
    """Attention in which all heads share one row as key and value, and a query sees few rows.

    Over the rows r that a query sees, `z = scale * q @ r`, and the result is
    `sum(exp(z) * r) / (exp(sink) + sum(exp(z)))`. Ranges leave out their end.

    Args:
        q: [T, H, D].
        kv: [N, D] in q's dtype.
        window: [T, 2] each query's range of `kv`.
        sinks: [H].
        scale: D ** -0.5 by default.
        entries: [E, D] more rows, which come with either `indices` or `entry_range`.
        indices: [T, K] each query's rows of `entries`. -1 is skipped.
        entry_range: [T, 2] each query's range of `entries`.
        kv_valid: [N] False hides a row of `kv`.

    Returns:
        [T, H, D] in q's dtype.
    """
    checks.check_tensor("q", q, FLOATS, None, ("T", "H", "D"))
    device, (queries, heads, size) = q.device, q.shape
    if not 1 <= size <= _MAX_HEAD_SIZE:
        raise ValueError(f"q has head size {size}, expected 1 to {_MAX_HEAD_SIZE}")
    checks.check_tensor("kv", kv, (q.dtype,), device, ("N", size))
    checks.check_tensor("sinks", sinks, ANY_FLOATS, device, (heads,))
    if entries is None:
        checks.refuse_without("entries", indices=indices, entry_range=entry_range)
    elif (indices is None) == (entry_range is None):
        raise ValueError("entries was given, expected exactly one of indices and entry_range")
    else:
        checks.check_tensor("entries", entries, (q.dtype,), device, ("E", size))
    table = partial(checks.as_indices, per_query=True)
    if (ranges := table("window", window, device, (queries, 2))) is None:
        raise TypeError("window is None, expected a tensor or a list")
    return native.sparse_attention(
        q=q,
        kv=kv,
        window=ranges,
        sinks=checks.narrowed(sinks),
        scale=checks.as_scale(scale, size),
        entries=entries,
        indices=table("indices", indices, device, (queries, "K")),
        entry_range=table("entry_range", entry_range, device, (queries, 2)),
        kv_valid=table("kv_valid", kv_valid, device, (kv.shape[0],), dtypes=(torch.bool,)),
    )
