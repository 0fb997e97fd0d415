"""What `split="auto"` does with a prompt. It depends only on lengths, so all ranks agree."""

import heapq
from collections.abc import Sequence

from .. import plan

SPLITS = ("auto", *plan.SPLITS)

# Zigzag doubles the pieces, whose exchanges cost the same at any length, and spares the last rank
# attention that grows with the square of its rows. Both grow alike with the ranks.
_ZIGZAG_ROWS = 1024
# Two contiguous ranks need no summaries at all, so they have more to lose.
_ZIGZAG_ROWS_OF_TWO = 2048
# Up to this many for each rank, a sequence's summaries would cost more than uneven attention does.
_WHOLE_ROWS = 768
# How far whole sequences may put the busiest rank above the mean.
_UNEVENNESS = 1.02


def choose_split(lengths: Sequence[int], cp_size: int, split: str) -> str:
    """The plan's split for sequences of these lengths."""
    if split != "auto":
        return split
    squares = sum(length * length for length in lengths)
    rows = _ZIGZAG_ROWS_OF_TWO if cp_size == 2 else _ZIGZAG_ROWS
    is_long = cp_size > 1 and squares > len(lengths) * (rows * cp_size) ** 2
    return "zigzag" if is_long else "contiguous"


def deal_short(
    lengths: Sequence[int], cp_size: int, split: str
) -> tuple[list[list[int]], list[int]]:
    """The sequences that each rank takes whole, and those that are cut."""
    whole: list[list[int]] = [[] for _ in range(cp_size)]
    longest = _WHOLE_ROWS * cp_size if split == "auto" else 0
    cut = [n for n, length in enumerate(lengths) if length > longest]
    short = (n for n, length in enumerate(lengths) if length <= longest)
    loads = [(0, rank) for rank in range(cp_size)]
    for n in sorted(short, key=lambda n: -lengths[n]):
        load, rank = loads[0]
        whole[rank].append(n)
        heapq.heapreplace(loads, (load + lengths[n], rank))

    rows = {rank: load for load, rank in sorted(loads)}
    allowed = (_UNEVENNESS - 1) * sum(lengths) / cp_size + 1
    while rows[busiest := max(rows, key=rows.__getitem__)] > sum(rows.values()) / cp_size + allowed:
        cut.append(whole[busiest].pop())
        rows[busiest] -= lengths[cut[-1]]
    return whole, cut
