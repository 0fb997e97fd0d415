"""The causal attention's registered operator, and its call into the C ABI."""

import torch
from torch import Tensor

from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.indices import check_bounds, check_rows, lengths, visible
from ..runtime.pytorch.registration import register
from ..runtime.pytorch.replay import on_every_call

ENTRY = EntryPoint("pk_causal_attention", __file__)
ROWS = ("q", "k", "v", "prefix_k", "prefix_v")


def _check_sequences(
    bounds_q: Tensor, bounds_k: Tensor, pages: Tensor | None, queries: int, pool: int, keys: int
) -> None:
    """With `pages`, `keys` is the size of one."""
    if not all(map(visible, (bounds_q, bounds_k, pages))):
        return
    check_bounds(bounds_q, queries, "cu_seqlens_q")
    check_bounds(bounds_k, keys if pages is None else 2**63, "cu_seqlens_k")
    counts = lengths(bounds_k, 1, keys)
    for n, (asking, held) in enumerate(zip(lengths(bounds_q, 1, queries), counts, strict=True)):
        if held < asking:
            raise ValueError(
                f"cu_seqlens_k gives {held} keys to sequence {n}, expected at least {asking}"
            )
        if pages is not None and held > pages.shape[1] * keys:
            raise ValueError(
                f"page_table has room for {pages.shape[1] * keys} keys a sequence, expected {held}"
            )
    if pages is not None and any(counts):
        # In lists: a decode step has few pages, and each of torch's operators costs it more.
        used = [-(-held // keys) for held in counts]
        for row, count in zip(pages[:, : max(used)].tolist(), used, strict=True):
            for page in row[:count]:
                if not 0 <= page < pool:
                    raise ValueError(f"page_table holds page {page}, expected one of k's {pool}")


def _allocate(q: Tensor, keeps_lse: bool) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3] if keeps_lse else 0, dtype=torch.float32)


def _kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    key_valid: Tensor | None,
    window: int,
    indices: Tensor | None,
    prefix_k: Tensor | None,
    prefix_v: Tensor | None,
    page_table: Tensor | None,
    int8: bool,
    keeps_lse: bool,
) -> tuple[Tensor, Tensor]:
    fields = dict(locals())
    if cu_seqlens_q is not None:
        sizes = q.shape[1], *k.shape[:2]
        on_every_call(_check_sequences, cu_seqlens_q, cu_seqlens_k, page_table, *sizes)
    on_every_call(check_rows, "indices", indices, k.shape[1], "keys")
    out, lse = _allocate(q, fields.pop("keeps_lse"))
    ENTRY(q.device, rows=ROWS, out=out, lse=lse if keeps_lse else None, **fields)
    return out, lse


causal_attention = register("_causal_attention", _kernel, _allocate)
