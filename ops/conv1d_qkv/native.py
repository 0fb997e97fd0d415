"""The convolution's registered operators, and their call into the C ABI."""

import torch
from torch import Tensor

from ..runtime.library.limits import HALVES, Takes
from ..runtime.pytorch import indices
from ..runtime.pytorch.entry_point import EntryPoint
from ..runtime.pytorch.registration import register
from ..runtime.pytorch.replay import on_every_call
from ..runtime.pytorch.snapshots import ARGUMENTS, LEADING, as_tables

SILU = 1
L2NORM = 2
MOST_CHANNELS = 2**24
_ON_CUDA = Takes(without=LEADING)
_ON_ASCEND = Takes(HALVES, without=("snapshot_offsets",), head_dim=128)
ENTRY = EntryPoint("pk_conv1d_qkv", __file__, "causal_conv1d_qkv", cuda=_ON_CUDA, ascend=_ON_ASCEND)


def _check_verification(
    cu_seqlens: Tensor | None,
    cache_indices: Tensor | None,
    num_accepted_tokens: Tensor,
    pad_slot_id: int,
    shape: torch.Size,
    columns: int,
    width: int,
) -> None:
    if not all(map(indices.visible, (cu_seqlens, cache_indices, num_accepted_tokens))):
        return
    slots = None if cache_indices is None else cache_indices.tolist()
    accepted = num_accepted_tokens.tolist()
    for n, length in enumerate(indices.lengths(cu_seqlens, shape[0], shape[1])):
        if length and not (slots and indices.is_padding(slots[n], pad_slot_id)):
            indices.check_accepted(n, accepted[n], columns - width + 2)
            if columns < width - 2 + length:
                raise ValueError(
                    f"conv_states has {columns} columns, expected at least {width - 2 + length} "
                    f"to verify the {length} tokens of sequence {n}"
                )


def _allocate(x: Tensor, out_dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.numel(), dtype=out_dtype)


def parts(packed: Tensor, x: Tensor, q_dim: int, k_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """An operator's result as q, k and v, each [B, T, its channels]."""
    batch, tokens, channels = x.shape
    sizes = q_dim, k_dim, channels - q_dim - k_dim
    flat = packed.split_with_sizes([batch * tokens * size for size in sizes])
    q, k, v = (part.view(batch, tokens, size) for part, size in zip(flat, sizes, strict=True))
    return q, k, v


def _kernel(
    x: Tensor,
    weight: Tensor,
    q_dim: int,
    k_dim: int,
    head_dim: int,
    flags: int,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    conv_states: Tensor | None = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    all_have_state: bool = False,
    history: str | None = None,
    num_accepted_tokens: Tensor | None = None,
    pad_slot_id: int = -1,
    out_dtype: torch.dtype = torch.float32,
    initial_states: Tensor | None = None,
    read_indices: Tensor | None = None,
    snapshot_offsets: Tensor | None = None,
    snapshot_indices: Tensor | None = None,
    snapshots: Tensor | None = None,
) -> Tensor:
    fields, width = dict(locals()), weight.shape[1]
    on_every_call(indices.check_bounds, cu_seqlens, x.shape[1])
    if initial_states is not None:
        # The kernels take a history only as a pool, which they overwrite.
        conv_states = initial_states.mT.clone(memory_format=torch.contiguous_format).mT
        all_have_state = True
    elif conv_states is not None:
        slots, _, columns = conv_states.shape
        on_every_call(indices.check_slots, "cache_indices", cache_indices, slots, pad_slot_id)
        if num_accepted_tokens is not None:
            given = cu_seqlens, cache_indices, num_accepted_tokens, pad_slot_id
            on_every_call(_check_verification, *given, x.shape, columns, width)
        elif history == "first":
            conv_states = conv_states.narrow(2, 0, width - 1)
            fields["snapshots"] = None if snapshots is None else snapshots.narrow(2, 0, width - 1)

    as_tables(fields)
    del fields["history"], fields["out_dtype"], fields["initial_states"]
    fields |= {"conv_states": conv_states, "all_have_state": all_have_state}
    ENTRY(x.device, rows=["x"], out=(out := _allocate(x, out_dtype)), **fields)
    return out


_POOL = (
    "conv_states",
    "cache_indices",
    "has_initial_state",
    "all_have_state",
    "history",
    "num_accepted_tokens",
    "pad_slot_id",
)
conv1d_qkv = register("_conv1d_qkv", _kernel, _allocate, without=_POOL + ARGUMENTS)
conv1d_qkv_pool = register(
    "_conv1d_qkv_pool",
    _kernel,
    _allocate,
    writes=["conv_states"],
    without=["initial_states", *ARGUMENTS],
)
conv1d_qkv_snapshots = register(
    "_conv1d_qkv_snapshots", _kernel, _allocate, writes=["conv_states", "snapshots"]
)
