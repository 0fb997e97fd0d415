"""Causal attention with grouped query heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.pytorch import checks, gradients
from ..runtime.pytorch.checks import FLOATS, Indices
from ..runtime.pytorch.replay import replayed
from . import backward, native

HEAD_SIZES = range(16, 257, 16)


@replayed
def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    cu_seqlens_q: Indices | None = None,
    cu_seqlens_k: Indices | None = None,
    key_valid: Tensor | Sequence[Sequence[bool]] | None = None,
    window: int | None = None,
    indices: Tensor | None = None,
    prefix_k: Tensor | None = None,
    prefix_v: Tensor | None = None,
    page_table: Indices | None = None,
    int8: bool = False,
) -> Tensor:
    """`softmax(scale * q @ k.T) @ v`, in which a query sees its own key and the earlier ones.

    A sequence's queries align to the end of its keys, as they do after a cached prefix. A query
    that sees no key gets zeros.

    Args:
        q: [B, T, H, D], where D is a multiple of 16 up to 256.
        k: [B, S, Hkv, D] in q's dtype, where S is at least T and Hkv divides H.
        v: like k.
        scale: D ** -0.5 by default.
        cu_seqlens_q: [N + 1] the bounds of the sequences in q's one row.
        cu_seqlens_k: [N + 1] their bounds in k's.
        key_valid: [B, S] False hides a key, as for padding.
        window: a query sees only this many places, which end with its own.
        indices: [B, T, K] the keys that each query sees, with no causal rule. -1 is skipped.
        prefix_k: [P, Hkv, D] keys that come before each sequence's own.
        prefix_v: their values.
        page_table: [N, M] each sequence's pages. k and v are then [pages, page size, Hkv, D], and
            `cu_seqlens_k` gives only the lengths.
        int8: allows both products in 8 bits where that is faster, at an error of 1.5% or more.

    Returns:
        [B, T, H, D] in q's dtype.
    """
    _check_rows(q, k, v, prefix_k, prefix_v, is_paged=page_table is not None)
    device, (batch, queries, _, size) = q.device, q.shape
    bounds, sequences = checks.as_sequences(cu_seqlens_q, batch, device, "cu_seqlens_q")
    if bounds is None:
        checks.refuse_without("cu_seqlens_q", cu_seqlens_k=cu_seqlens_k, page_table=page_table)
        if indices is None and k.shape[1] < queries:
            raise ValueError(f"k has {k.shape[1]} tokens, expected at least q's {queries}")
    elif cu_seqlens_k is None:
        checks.refuse_without("cu_seqlens_k", cu_seqlens_q=bounds)
    if window is not None:
        checks.check_int("window", window, 1)
    if indices is not None:
        _refuse_with("indices", cu_seqlens_q=bounds, window=window, prefix_k=prefix_k)
    if page_table is not None:
        _refuse_with("page_table", key_valid=key_valid)
    checks.check_bool("int8", int8)
    if int8 or page_table is not None:
        reason = "a call with page_table or int8 is forward-only; call it under torch.no_grad()"
        checks.refuse_gradients(reason, q=q, k=k, v=v, prefix_k=prefix_k, prefix_v=prefix_v)

    def table(name: str, given: Any, *shape: int | str, **options: Any) -> Tensor | None:
        return checks.as_indices(name, given, device, shape, per_query=True, **options)

    call: dict[str, Any] = {
        **{"q": q, "k": k, "v": v, "scale": checks.as_scale(scale, size)},
        "cu_seqlens_q": bounds,
        "cu_seqlens_k": table("cu_seqlens_k", cu_seqlens_k, sequences + 1),
        "key_valid": table("key_valid", key_valid, batch, k.shape[1], dtypes=(torch.bool,)),
        "window": window or 0,
        "indices": table("indices", indices, batch, queries, "K"),
        **{"prefix_k": prefix_k, "prefix_v": prefix_v},
    }
    if gradients.wanted(q, k, v, prefix_k, prefix_v):
        out: Tensor = backward.causal_attention(**call)[0]
        return out
    pages = table("page_table", page_table, sequences, "M")
    return native.causal_attention(**call, page_table=pages, int8=int8, keeps_lse=False)[0]


def _check_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    prefix_k: Tensor | None,
    prefix_v: Tensor | None,
    *,
    is_paged: bool,
) -> None:
    checks.check_input("q", q, FLOATS, None, ("B", "T", "H", "D"))
    like_q, (batch, _, heads, size) = ((q.dtype,), q.device), q.shape
    if size % HEAD_SIZES.step or not HEAD_SIZES[0] <= size <= HEAD_SIZES[-1]:
        raise ValueError(f"q has head size {size}, expected a multiple of 16 up to 256")
    outer = ("pages", "page size") if is_paged else (batch, "S")
    checks.check_input("k", k, *like_q, (*outer, "Hkv", size))
    checks.check_input("v", v, *like_q, tuple(k.shape))
    if k.shape[2] == 0 or heads % k.shape[2]:
        raise ValueError(f"k has {k.shape[2]} heads, expected a divisor of q's {heads}")
    if prefix_k is None:
        checks.refuse_without("prefix_k", prefix_v=prefix_v)
    else:
        checks.check_input("prefix_k", prefix_k, *like_q, ("P", k.shape[2], size))
        checks.check_input("prefix_v", prefix_v, *like_q, tuple(prefix_k.shape))


def _refuse_with(given: str, **others: object) -> None:
    for name, value in others.items():
        if value is not None:
            raise ValueError(f"{name} was given with {given}, expected only one of them")
