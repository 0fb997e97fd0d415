"""Checks on the values of index arguments, run inside the registered operators.

Values on an accelerator are read only under PREFILLKIT_DEBUG=1, because that synchronises.
Without these checks the kernels stay in bounds, and a bad slot fails an assertion on the device.
"""

import os
from itertools import chain, pairwise

import torch
from torch import Tensor

from ..library.selection import host_reads


def visible(tensor: Tensor | None) -> bool:
    """Whether this argument is absent, or the host may read it."""
    return tensor is None or host_reads(tensor) or os.environ.get("PREFILLKIT_DEBUG") == "1"


def check_bounds(cu_seqlens: Tensor | None, tokens: int, name: str = "cu_seqlens") -> None:
    if cu_seqlens is None or not visible(cu_seqlens):
        return
    bounds = cu_seqlens.tolist()
    if bounds[0] != 0:
        raise ValueError(f"{name} starts at {bounds[0]}, expected 0")
    if bounds != sorted(bounds):
        n = min(range(1, len(bounds)), key=lambda n: bounds[n] - bounds[n - 1])
        raise ValueError(
            f"{name} falls from {bounds[n - 1]} to {bounds[n]} at entry {n}, "
            "expected it never to decrease"
        )
    if bounds[-1] > tokens:
        raise ValueError(f"{name} ends at {bounds[-1]}, expected at most T = {tokens}")


def lengths(cu_seqlens: Tensor | None, batch: int, tokens: int) -> list[int]:
    if cu_seqlens is None:
        return [tokens] * batch
    return [end - start for start, end in pairwise(cu_seqlens.tolist())]


def is_padding(slot: int, pad_slot_id: int) -> bool:
    return slot in (-1, pad_slot_id)


def check_slots(name: str, table: Tensor | None, pool_size: int, pad_slot_id: int) -> None:
    if table is None or not visible(table):
        return
    slots = table.tolist() if table.ndim == 1 else list(chain(*table.tolist()))
    seen = set()
    for slot in slots:
        if slot in (-1, pad_slot_id):
            continue
        if not 0 <= slot < pool_size:
            raise ValueError(
                f"{name} holds slot {slot}, expected padding or one of the pool's {pool_size}"
            )
        if slot in seen:
            raise ValueError(f"{name} holds slot {slot} twice, expected each live slot once")
        seen.add(slot)


def check_accepted(sequence: int, accepted: int, most: int) -> None:
    if not 1 <= accepted <= most:
        raise ValueError(f"num_accepted_tokens[{sequence}] is {accepted}, expected 1 to {most}")


def check_rows(name: str, table: Tensor | None, rows: int, what: str) -> None:
    if table is not None and table.numel() and visible(table):
        for index in map(int, table.aminmax()):
            if not -1 <= index < rows:
                raise ValueError(f"{name} holds {index}, expected -1 or one of {rows} {what}")


def check_ranges(name: str, ranges: Tensor | None, rows: int) -> None:
    if ranges is None or not visible(ranges):
        return
    starts, ends = ranges.unbind(1)
    if (wrong := (starts < 0) | (starts > ends) | (ends > rows)).any():
        at = int(wrong.nonzero()[0])
        raise ValueError(
            f"{name}[{at}] is {ranges[at].tolist()}, expected 0 <= start <= end <= {rows}"
        )


def is_capturing(device: torch.device) -> bool:
    return device.type != "cpu" and bool(getattr(torch, device.type).is_current_stream_capturing())


def on_device(tensor: Tensor | None, device: torch.device) -> Tensor | None:
    """Upload an index argument that came as a list or a CPU tensor."""
    if tensor is None or tensor.device == device:
        return tensor
    if is_capturing(device):
        raise ValueError(
            "an index argument is a list or a CPU tensor, "
            f"expected a tensor on {device} while a graph is being captured"
        )
    # A fresh pinned copy: the transfer is asynchronous, and the caller may reuse its tensor.
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return staged.copy_(tensor).to(device, non_blocking=True)
