"""The indexer's tiles, and the launches of a call."""

from typing import Any

import torch

from ...runtime.triton.plan import ALIGNMENT, Count, Plan, blocks_in, power_of_two, round_up
from ..native import ENTRY

#: Queries go in tiles whose ranks take at most this, unless one query alone needs more.
MOST_RANK_BYTES = 128 << 20
_QUERIES_A_BLOCK = 32
#: Of the keys that a block holds, and of the heads that it takes at once, in bf16.
_KEY_VALUES, _HEAD_VALUES = 256 * 128, 64 * 128
#: The ranks that a block of `select` holds: usually, and where few queries have many keys.
_CHUNK, _LONG_CHUNK = 2048, 4096


def index_topk(plan: Plan, args: Any) -> None:
    q, keys, weights, key_range, out = map(
        plan.tensor, ("q", "keys", "weights", "key_range", "out")
    )
    (queries, heads, size), rows, k = q.shape[:3], keys.shape[0], out.shape[1]
    if not queries or not k:
        return
    padded, columns = max(power_of_two(size), 16), round_up(rows + 1, ALIGNMENT)
    height = min(queries, 1 << max((MOST_RANK_BYTES // (4 * columns)).bit_length() - 1, 0))
    is_few = queries < plan.chip.multiprocessors
    chunk = _LONG_CHUNK if is_few else _CHUNK
    ranks = plan.scratch(torch.int32, height, columns)
    kept, places = (plan.scratch(torch.int32, height * (rows > chunk), columns) for _ in range(2))

    # Each fp32 value takes the room of four: itself, or its three pieces in bf16.
    room = padded * (4 if q.dtype == torch.float32 else 1)
    is_small = is_few or plan.chip.most_shared_bytes < 128 << 10
    keys_at_once = max(min(_KEY_VALUES // room, 64 if is_small else 256), 16)
    heads_at_once = max(min(_HEAD_VALUES // room, 64, power_of_two(heads)), 8)
    for first in range(0, queries, height):
        count, ranges = min(height, queries - first), key_range.from_row(first)
        plan.launch(
            "score",
            blocks_in(count, _QUERIES_A_BLOCK) * blocks_in(rows, keys_at_once) * (rows > k),
            8 if keys_at_once == 256 else 4,
            3,
            q=q.from_row(first),
            keys=keys,
            weights=weights.from_row(first),
            key_range=ranges,
            ranks=ranks,
            queries=Count(count),
            rows=Count(rows),
            k=Count(k),
            HEADS=heads,
            SIZE=size,
            QUERIES=_QUERIES_A_BLOCK,
            KEYS=keys_at_once,
            HEADS_AT_ONCE=heads_at_once,
            PADDED_SIZE=padded,
        )
        plan.launch(
            "select",
            count,
            chunk // 256,
            ranks=ranks,
            kept=kept,
            places=places,
            key_range=ranges,
            out=out.from_row(first),
            rows=Count(rows),
            k=Count(k),
            CHUNK=chunk,
        )


PLANNERS = {ENTRY.name: index_topk}
