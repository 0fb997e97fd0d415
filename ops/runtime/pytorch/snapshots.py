"""The arguments with which a sequence resumes from another slot, or leaves states from its middle.

The CPU takes them all, and Ascend takes read_indices. Each library checks their values.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import checks
from .checks import Indices
from .plain import slot_table

ARGUMENTS = ("read_indices", "snapshot_offsets", "snapshot_indices", "snapshots")
#: The others need one of these, so a backend that refuses them refuses all.
LEADING = ARGUMENTS[:2]
FORWARD_ONLY = "a call that saves snapshots is forward-only; call it under torch.no_grad()"


def checked_snapshots(
    pool_name: str,
    pool: Tensor | None,
    state_shape: tuple[int, ...],
    sequences: int,
    device: torch.device,
    read_indices: Indices | None,
    offsets: Indices | None,
    indices: Indices | None,
    snapshots: Tensor | None,
) -> dict[str, Any]:
    """The four as the operators take them, or nothing if none was given."""
    if pool is None:
        checks.refuse_without(pool_name, read_indices=read_indices)
    if offsets is None:
        checks.refuse_without("snapshot_offsets", snapshot_indices=indices, snapshots=snapshots)
        if read_indices is None:
            return {}
    reads = checks.as_indices("read_indices", read_indices, device, (sequences,))
    table = checks.as_indices("snapshot_offsets", offsets, device, (sequences,), (sequences, "C"))
    slots, apart = None, None if snapshots is pool else snapshots
    if table is not None:
        slots = checks.as_indices("snapshot_indices", indices, device, tuple(table.shape))
        if apart is not None:
            shape = (table.numel() if slots is None else "slots", *state_shape)
            checks.check_pool("snapshots", apart, device, shape)
        elif pool is None or slots is None:
            raise ValueError(
                f"snapshot_offsets was given, but it needs snapshots, "
                f"or {pool_name} and snapshot_indices"
            )
    return dict(zip(ARGUMENTS, (reads, table, slots, apart), strict=True))


def as_tables(fields: dict[str, Any]) -> None:
    """The C ABI takes [N, 1] for [N]."""
    for name in ("snapshot_offsets", "snapshot_indices"):
        if fields.get(name) is not None and fields[name].ndim == 1:
            fields[name] = fields[name].unsqueeze(1)


def plain_slots(
    offsets: Indices | None, indices: Indices | None, sequences: int, pad_slot_id: int
) -> Iterator[list[tuple[int, int]]]:
    """For the references: the offset and the slot of each sequence's snapshots."""
    slots = slot_table(indices, sequences, pad_slot_id)
    for n, row in enumerate(slot_table([[]] * sequences if offsets is None else offsets, 0, 0)):
        targets = range(n * len(row), (n + 1) * len(row)) if indices is None else slots[n]
        yield [(at, to) for at, to in zip(row, targets, strict=True) if at and to is not None]
