"""causal_conv1d_qkv in plain torch."""

from typing import Literal

import torch
from torch import Tensor

from ..runtime.pytorch.checks import Flags, Indices
from ..runtime.pytorch.plain import compute_dtype, l2norm, per_sequence, sequence_rows, slot_table
from ..runtime.pytorch.snapshots import plain_slots


def causal_conv1d_qkv(
    x: Tensor,
    weight: Tensor,
    *,
    q_dim: int,
    k_dim: int,
    v_dim: int,
    head_dim: int = 128,
    bias: Tensor | None = None,
    cu_seqlens: Indices | None = None,
    conv_states: Tensor | None = None,
    cache_indices: Indices | None = None,
    has_initial_state: Flags | None = None,
    history: Literal["last", "first"] | None = None,
    num_accepted_tokens: Indices | None = None,
    pad_slot_id: int = -1,
    out_dtype: torch.dtype | None = None,
    initial_states: Tensor | None = None,
    read_indices: Indices | None = None,
    snapshot_offsets: Indices | None = None,
    snapshot_indices: Indices | None = None,
    snapshots: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The definition of `prefillkit.ops.causal_conv1d_qkv`."""
    dtype = compute_dtype(x)
    taps = weight.flatten(1).to(dtype)
    channels, width = taps.shape
    tokens = x.flatten(0, -2)
    sequences = sequence_rows(cu_seqlens, x.shape[0] if x.ndim == 3 else 1, x.shape[-2])
    slots = slot_table(cache_indices, len(sequences), pad_slot_id)
    resumes = per_sequence(has_initial_state, False, len(sequences))
    accepted = per_sequence(num_accepted_tokens, 1, len(sequences))
    kept = width - 1 if conv_states is None or history == "first" else conv_states.shape[2]
    sources = slots if read_indices is None else slot_table(read_indices, 0, pad_slot_id)
    saves = plain_slots(snapshot_offsets, snapshot_indices, len(sequences), pad_slot_id)
    snapshots = conv_states if snapshots is None else snapshots

    c = tokens.new_zeros(tokens.shape, dtype=dtype)
    for rows, (slot,), (source,), resume, a, saved in zip(
        sequences, slots, sources, resumes, accepted, saves, strict=True
    ):
        length = rows.stop - rows.start
        if slot is None or length == 0:
            continue
        past = c.new_zeros(kept, channels)
        if initial_states is not None:
            past = initial_states[slot].T.to(dtype)
        elif conv_states is not None and resume and source is not None:
            past = conv_states[source, :, a - 1 : a - 1 + kept].T.to(dtype)
        p = torch.cat([past, tokens[rows].to(dtype)])
        if bias is not None:
            c[rows] = bias.to(dtype)
        for j in range(width):
            c[rows].addcmul_(p[kept - (width - 1) + j :][:length], taps[:, j])
        if snapshots is not None:
            for offset, target in saved:
                snapshots[target, :, :kept] = p[offset : offset + kept].T
        if conv_states is not None:
            last = p[-kept:] if num_accepted_tokens is None else p[1:]
            conv_states[slot, :, : len(last)] = last.T

    q, k, v = (
        part.reshape(*x.shape[:-1], part.shape[1] // head_dim, head_dim)
        for part in torch.nn.functional.silu(c).split_with_sizes([q_dim, k_dim, v_dim], dim=1)
    )
    result = out_dtype or x.dtype
    return l2norm(q).to(result), l2norm(k).to(result), v.to(result).contiguous()
