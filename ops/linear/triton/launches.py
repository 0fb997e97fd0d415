"""The launches of a call of the packed Linear layers or experts."""

from dataclasses import replace
from typing import Any

import torch

from ...runtime.pytorch.entry_point import EntryPoint
from ...runtime.triton.plan import ALIGNMENT, Argument, Count, Plan, View, blocks_in, power_of_two
from ..native import EXPERTS, LINEAR, Format
from .tiles import Product, Tile, tile_for

_SORTED_AT_ONCE, _COMBINED_AT_ONCE = 2048, 512
_Arguments = dict[str, Argument]


def _is_fp4(entry: EntryPoint, args: Any, **call: object) -> bool:
    format = Format(args.format)
    if reason := entry.refusal("triton", format=format.name.lower(), **call):
        raise ValueError(f"triton backend: {reason}")
    return format == Format.FP4


def _multiply(plan: Plan, product: Product, tile: Tile, tiles: int, given: _Arguments) -> None:
    stacks = (given.get(name) for name in ("weight", "scale", "up", "up_scale"))
    is_aligned = not any(isinstance(stack, View) and stack.phase for stack in stacks)
    plan.launch(
        "multiply",
        tiles * blocks_in(product.rows, tile.rows),
        tile.warps,
        tile.stages,
        inputs=product.inputs,
        weight_columns=product.inputs // (2 if product.is_fp4 else 1),
        scale_columns=blocks_in(product.inputs, product.scaled),
        outputs=product.rows // (2 if "up" in given else 1),
        FP4=product.is_fp4,
        ROWS=tile.rows,
        TOKENS=tile.tokens,
        STEP=tile.step,
        SLICES=tile.slices,
        FOLDS=tile.folds,
        # As wgmma wants them.
        BY_TWO=plan.chip.architecture == 90 and tile.rows >= 64,
        GAP_UNIT=ALIGNMENT if is_aligned else 1,
        **{"pairs_a_row": 1} | given,
    )


def _stack_of_one(plan: Plan, field: str) -> View:
    matrix = plan.tensor(field)
    return replace(matrix, stride=(0, *matrix.stride))


def linear(plan: Plan, args: Any) -> None:
    is_fp4, x = _is_fp4(LINEAR, args), plan.tensor("x")
    tokens, inputs = x.shape[:2]
    shared: _Arguments = {"x": x, "tokens": Count(tokens)}
    if args.is_gated:
        shared |= {"up": _stack_of_one(plan, "weight1"), "up_scale": _stack_of_one(plan, "scale1")}
        shared["limit"] = args.limit
    for end in (end for end in ("", "1", "2", "3") if plan.has(f"out{end}")):
        weight, scale = _stack_of_one(plan, f"weight{end}"), _stack_of_one(plan, f"scale{end}")
        own: _Arguments = {"weight": weight, "scale": scale, "out": plan.tensor(f"out{end}")}
        if plan.has(f"bias{end}"):
            own["bias"] = plan.tensor(f"bias{end}")
        product = Product(is_fp4, x.dtype, scale.dtype, tokens, inputs, weight.shape[0])
        # The tile sets the order of the sums, which gating must not change.
        tile = tile_for(product, plan.chip)
        product = replace(product, rows=product.rows * (2 if args.is_gated else 1))
        _multiply(plan, product, tile, blocks_in(tokens, tile.tokens), shared | own)


def _route(plan: Plan, choices: View, experts: int, height: int) -> tuple[int, _Arguments]:
    """The number of tiles of pairs, and the arguments from which `multiply` finds each."""
    tokens, chosen = choices.shape[:2]
    pairs = tokens * chosen
    # So few seldom share an expert, and would leave most sorted tiles empty.
    if tokens == 1 or 2 * pairs <= experts:
        return pairs, {"choices": choices, "chosen": chosen, "experts": Count(experts)}
    count = pairs // height + experts
    order, tiles = plan.scratch(torch.int32, pairs), plan.scratch(torch.int32, count, 3)
    plan.launch(
        "sort_pairs",
        experts,
        8,
        choices=choices,
        order=order,
        tiles=tiles,
        pairs=Count(pairs),
        experts=Count(experts),
        CHOSEN=chosen,
        TOKENS=height,
        CHUNK=_SORTED_AT_ONCE,
    )
    return count, {"order": order, "tiles": tiles}


def _run_experts(plan: Plan, is_fp4: bool, limit: float, results: View) -> None:
    x, choices, gate, scale = map(plan.tensor, ("x", "choices", "gate", "gate_scale"))
    (pairs, hidden), (experts, width) = results.shape, gate.shape[:2]
    groups = min(experts, pairs)
    each = min(blocks_in(pairs, groups), x.shape[0])
    gating = Product(is_fp4, x.dtype, scale.dtype, each, hidden, 2 * width, groups)
    down = replace(gating, inputs=width, rows=hidden)
    first, second = tile_for(gating, plan.chip), tile_for(down, plan.chip)
    # They share one table of tiles.
    height = min(first.tokens, second.tokens)
    tiles, routes = _route(plan, choices, experts, height)

    gated = plan.scratch(x.dtype, pairs, width)
    given: _Arguments = {"x": x, "weight": gate, "scale": scale, "out": gated, "limit": limit}
    given |= {name: plan.tensor(name) for name in ("up", "up_scale")}
    given["pairs_a_row"] = choices.shape[1]
    _multiply(plan, gating, replace(first, tokens=height), tiles, routes | given)
    given = {"x": gated, "out": results}
    given |= {"weight": plan.tensor("down"), "scale": plan.tensor("down_scale")}
    _multiply(plan, down, replace(second, tokens=height), tiles, routes | given)


def routed_experts(plan: Plan, args: Any) -> None:
    is_fp4 = _is_fp4(EXPERTS, args, addresses=args.addresses or None)
    x, choices, experts = plan.tensor("x"), plan.tensor("choices"), args.gate.shape[0]
    (tokens, hidden), chosen = x.shape[:2], choices.shape[1]
    results = plan.scratch(x.dtype, tokens * chosen, hidden)
    if experts and tokens and chosen:
        _run_experts(plan, is_fp4, args.limit, results)
    plan.launch(
        "combine",
        tokens * blocks_in(hidden, _COMBINED_AT_ONCE),
        4,
        results=results,
        choices=choices,
        shares=plan.tensor("shares"),
        out=plan.tensor("out"),
        hidden=hidden,
        experts=Count(experts),
        CHOSEN=chosen,
        PLACES=power_of_two(chosen),
        WIDTH=_COMBINED_AT_ONCE,
    )


PLANNERS = {LINEAR.name: linear, EXPERTS.name: routed_experts}
