"""The gated delta rule's registered operators, and their calls into the C ABI."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.library.limits import HALVES, Takes
from ..runtime.pytorch import indices
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register
from ..runtime.pytorch.replay import on_every_call
from ..runtime.pytorch.snapshots import ARGUMENTS, LEADING, as_tables


def _takes(*, cuda: tuple[str, ...] = (), ascend: tuple[str, ...] = ()) -> dict[str, Takes]:
    """Without these arguments."""
    return {
        "cuda": Takes(HALVES, without=cuda, K=range(8, 129, 8), V=range(8, 257, 8)),
        "ascend": Takes(HALVES, without=ascend, K=128, V=128),
    }


_CHUNK_TAKES = _takes(cuda=LEADING, ascend=("snapshot_offsets",))
CHUNK = EntryPoint("pk_gated_delta_chunk", __file__, "chunk_gated_delta_rule", **_CHUNK_TAKES)
UPDATE = EntryPoint("pk_gated_delta_update", __file__, "gated_delta_rule_update", **_takes())


def _check_verification(
    cu_seqlens: Tensor | None,
    state_indices: Tensor,
    num_accepted_tokens: Tensor | None,
    pad_slot_id: int,
    shape: torch.Size,
) -> None:
    if not all(map(indices.visible, (cu_seqlens, state_indices, num_accepted_tokens))):
        return
    table, lengths = state_indices.tolist(), indices.lengths(cu_seqlens, shape[0], shape[1])
    counts = [1] * len(table) if num_accepted_tokens is None else num_accepted_tokens.tolist()
    for n, (slots, length) in enumerate(zip(table, lengths, strict=True)):
        if length and not all(indices.is_padding(slot, pad_slot_id) for slot in slots):
            indices.check_accepted(n, counts[n], len(slots))
            if length > len(slots):
                raise ValueError(
                    f"state_indices has {len(slots)} columns, "
                    f"expected one for each of the {length} tokens of sequence {n}"
                )


def _call(
    entry: EntryPoint, state_v_first: bool, use_qk_l2norm_in_kernel: bool, **fields: Any
) -> Tensor:
    """Check the index values, and put the tensors among `fields` as the C ABI takes them."""
    q, slots, pad_slot_id = fields["q"], fields["state_indices"], fields["pad_slot_id"]
    on_every_call(indices.check_bounds, fields["cu_seqlens"], q.shape[1])
    if slots is not None:
        pool_size = fields["states"].shape[0]
        on_every_call(indices.check_slots, "state_indices", slots, pool_size, pad_slot_id)
        if slots.ndim == 1:
            fields["state_indices"] = slots.unsqueeze(1)
        else:
            given = fields["cu_seqlens"], slots, fields["num_accepted_tokens"], pad_slot_id
            on_every_call(_check_verification, *given, q.shape)
            fields["slot_per_token"] = True

    as_tables(fields)
    for name in ("initial_state", "final_state", "states", "snapshots"):
        if state_v_first and fields.get(name) is not None:
            fields[name] = fields[name].mT
    out: Tensor = fields["out"]
    entry(q.device, rows=("q", "k", "v"), l2norm=use_qk_l2norm_in_kernel, **fields)
    return out


def _allocate(v: Tensor) -> Tensor:
    return v.new_empty(v.shape)


def _allocate_chunk(
    q: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None,
    state_v_first: bool,
    state_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    if state_dtype is None:
        return _allocate(v), v.new_empty(0)
    count = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    sizes = (v.shape[3], q.shape[3]) if state_v_first else (q.shape[3], v.shape[3])
    return _allocate(v), v.new_empty((count, v.shape[2], *sizes), dtype=state_dtype)


def _chunk(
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
    states: Tensor | None = None,
    state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    all_have_state: bool = False,
    pad_slot_id: int = -1,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    read_indices: Tensor | None = None,
    snapshot_offsets: Tensor | None = None,
    snapshot_indices: Tensor | None = None,
    snapshots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the final state, which is empty unless there is a `state_dtype`."""
    fields = dict(locals())
    fields["out"], final = _allocate_chunk(
        q, v, cu_seqlens, state_v_first, fields.pop("state_dtype")
    )
    return _call(CHUNK, final_state=None if state_dtype is None else final, **fields), final


def _update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    state_v_first: bool,
    state_indices: Tensor | None,
    cu_seqlens: Tensor | None,
    num_accepted_tokens: Tensor | None,
    scale: float,
    use_qk_l2norm_in_kernel: bool,
    pad_slot_id: int,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
) -> Tensor:
    return _call(UPDATE, all_have_state=True, out=_allocate(v), **locals())


_POOL = ("states", "state_indices", "has_initial_state", "all_have_state", "pad_slot_id")
chunk = register("_gated_delta_chunk", _chunk, _allocate_chunk, without=_POOL + ARGUMENTS)
chunk_pool = register(
    "_gated_delta_chunk_pool", _chunk, _allocate_chunk, writes=["states"], without=ARGUMENTS
)
chunk_snapshots = register(
    "_gated_delta_chunk_snapshots", _chunk, _allocate_chunk, writes=["states", "snapshots"]
)
update = register("_gated_delta_update", _update, _allocate, writes=["states"])
