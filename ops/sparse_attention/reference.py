"""sparse_attention in plain torch. It gathers the rows of a few queries at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..runtime.pytorch.checks import Indices
from ..runtime.pytorch.plain import compute_dtype, rows_in

_TILE = 16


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
    """The definition of `prefillkit.ops.sparse_attention`."""
    dtype, out = compute_dtype(q), q.new_empty(q.shape)
    scale = q.shape[2] ** -0.5 if scale is None else scale

    def table(given: Indices | Sequence[bool], tile: slice) -> Tensor:
        return torch.as_tensor(given[tile], device=q.device)

    # Row -1 is then a hidden one.
    valid = None if kv_valid is None else pad(table(kv_valid, slice(None)).bool(), (0, 1))
    for first in range(0, len(q), _TILE):
        tile = slice(first, first + _TILE)
        recent = rows_in(table(window, tile))
        chosen = [(kv, recent if valid is None else recent.masked_fill(~valid[recent], -1))]
        if entries is not None and indices is not None:
            chosen.append((entries, table(indices, tile).long()))
        elif entries is not None and entry_range is not None:
            chosen.append((entries, rows_in(table(entry_range, tile))))
        rows = torch.cat([_gather(source, at) for source, at in chosen], dim=1).to(dtype)
        hidden = torch.cat([at < 0 for _, at in chosen], dim=1)
        logits = (scale * (q[tile].to(dtype) @ rows.mT)).masked_fill(hidden[:, None], -torch.inf)
        # A finite sink, so that a query which sees nothing gets zeros.
        sink = sinks.to(dtype).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
        weights = torch.cat([logits, sink[:, None].expand(len(rows), -1, 1)], dim=2).softmax(2)
        out[tile] = weights[..., :-1] @ rows
    return out


def _gather(source: Tensor, at: Tensor) -> Tensor:
    """Zeros where `at` is -1, whatever `source` holds."""
    if len(source) == 0:
        return source.new_zeros(*at.shape, source.shape[1])
    return source[at].masked_fill_(at[..., None] < 0, 0)
