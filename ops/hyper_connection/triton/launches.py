"""The hyper-connections' tiles, and the launches of each call."""

from typing import Any

import torch

from ...runtime.triton.plan import Count, Plan, blocks_in, power_of_two
from ..native import COLLAPSE, EXPAND

_WARPS = 4
#: Each thread takes 16 bytes of a stream in bf16.
_WIDTH = _WARPS * 32 * 8
#: The projection is cut into parts until each multiprocessor has this many blocks.
_BLOCKS_EACH, _MOST_PARTS = 4, 64
_STEP = 64


def collapse(plan: Plan, args: Any) -> None:
    streams, projection = plan.tensor("streams"), plan.tensor("projection")
    (tokens, n, width), logits = streams.shape[:3], projection.shape[0]
    if not tokens:
        return
    is_few, padded_n = tokens <= 64, power_of_two(n)
    height = 16 if is_few or logits > 32 or streams.dtype == torch.float32 else 128
    tiles, steps = blocks_in(tokens, height), n * blocks_in(width, _STEP)
    parts = min(blocks_in(_BLOCKS_EACH * plan.chip.multiprocessors, tiles), steps, _MOST_PARTS)
    shared: dict[str, Any] = {
        "streams": streams,
        "sums": plan.scratch(torch.float32, tokens * parts, logits + 1),
        "tokens": Count(tokens),
        "width": width,
        "parts": Count(parts),
        "N": n,
        "LOGITS": logits,
    }
    plan.launch(
        "project",
        tiles * parts,
        8 if height == 128 else _WARPS,
        3,
        255,
        projection=projection,
        PADDED_LOGITS=max(power_of_two(logits), 16),
        TOKENS=height,
        STEP=_STEP,
        **shared,
    )
    # A thread for each entry of comb, or where there are few tokens, for some of its parts.
    mixed = 1 if is_few else max(_WARPS * 32 // padded_n**2, 1)
    mixing = plan.tensor("mixing") if logits > n else None
    plan.launch(
        "collapse",
        (blocks_in(tokens, mixed) if mixing else 0) + tokens * blocks_in(width, _WIDTH),
        _WARPS,
        base=plan.tensor("base"),
        scale=plan.tensor("scale"),
        out=plan.tensor("out"),
        mixing=mixing,
        iterations=Count(args.iterations),
        norm_eps=args.norm_eps,
        eps=args.eps,
        PADDED_N=padded_n,
        PARTS=_MOST_PARTS if is_few else 8,
        MIXED=mixed,
        WIDTH=_WIDTH,
        **shared,
    )


def expand(plan: Plan, args: Any) -> None:
    tensors = {name: plan.tensor(name) for name in ("streams", "update", "post", "comb", "out")}
    tokens, n, width = tensors["streams"].shape[:3]
    blocks = tokens * blocks_in(width, _WIDTH)
    plan.launch("expand", blocks, _WARPS, width=width, N=n, WIDTH=_WIDTH, **tensors)


PLANNERS = {COLLAPSE.name: collapse, EXPAND.name: expand}
