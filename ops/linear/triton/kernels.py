"""Products with FP4 and FP8 weights, for one matrix or for each token's experts.

A block computes weights @ x.T for ROWS outputs and TOKENS tokens. The weights are the left operand,
so they are decoded in registers on their way to the tensor cores, and few tokens waste little. With
SLICES > 1, each warp takes a slice of every step along K, so that thin blocks can fill the chip.

Experts take four launches: `sort_pairs`, the gated product, the down product and `combine`. A pair
is a token and one of its choices, numbered in the order of `choices`. Few pairs are not sorted.
"""

import triton
import triton.language as tl

from ...runtime.triton.exact import product
from .formats import from_fp4, from_fp8, scale_in_fp32

_LOG2_E = tl.constexpr(1.4426950408889634)
#: The first is exact in fp32.
_LN_2_HIGH, _LN_2_LOW = tl.constexpr(0.693145751953125), tl.constexpr(1.4286068203094173e-06)


@triton.jit
def _sum_along_k(
    x: tl.tensor,
    is_token: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    inputs: tl.tensor,
    weight_columns: tl.tensor,
    scale_columns: tl.tensor,
    FP4: tl.constexpr,
    STEP: tl.constexpr,
    SLICES: tl.constexpr,
    FOLDS: tl.constexpr,
    BY_TWO: tl.constexpr,
) -> tl.tensor:
    """From pointers to the rows of x and of the weights and scales, [ROWS, TOKENS] in fp32.

    FOLDS scales the weights, which powers of two do exactly. Otherwise each step's sum is scaled.
    """
    ROWS: tl.constexpr = weight.shape[0]
    SCALED: tl.constexpr = 32 if FP4 else 128
    PACKED: tl.constexpr = 2 if FP4 else 1
    TOKENS: tl.constexpr = x.shape[0]
    if SLICES > 1:
        own, total = (
            tl.arange(0, SLICES)[:, None, None],
            tl.zeros((SLICES, ROWS, TOKENS), tl.float32),
        )
    else:
        own, total = 0, tl.zeros((ROWS, TOKENS), tl.float32)
    ks = own * STEP + tl.arange(0, STEP)[None, :]
    columns = own * (STEP // PACKED) + tl.arange(0, STEP // PACKED)[None, :]
    blocks = own * STEP // SCALED + tl.arange(0, max(STEP // SCALED, 1))[None, :]
    x, is_token = x[:, None] + ks.to(tl.int64) * x_stride, is_token[:, None]
    weight, scale = weight[:, None] + columns, scale[:, None] + blocks

    # Triton does not fetch loads as narrow as the scales' ahead, so the loop does.
    coming = tl.load(scale, blocks < scale_columns, 0)
    for done in range(0, tl.cdiv(inputs, SLICES * STEP)):
        scales, at = coming, (done + 1) * (SLICES * STEP) // SCALED
        coming = tl.load(scale + at, blocks < scale_columns - at, 0)
        at = done * (SLICES * STEP // PACKED)
        codes = tl.load(weight + at, columns < weight_columns - at, 0)
        at = done * (SLICES * STEP)
        tokens = tl.load(x + tl.cast(at, tl.int64) * x_stride, is_token & (ks < inputs - at), 0.0)
        tokens = tokens.permute(0, 2, 1) if SLICES > 1 else tokens.T
        if FOLDS:
            total = tl.dot(from_fp4(codes, scales), tokens, total)
        else:
            values = from_fp4(codes, None) if FP4 else from_fp8(codes, BY_TWO)
            factors = tl.broadcast_to(scale_in_fp32(scales), total.shape)
            total = tl.fma(product(values, tokens), factors, total)
    if SLICES > 1:
        total = tl.sum(total, 0)
    return total


@triton.jit
def _gated(both: tl.tensor, limit: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Gate and up alternate in eights of rows, which puts each two in one thread."""
    ROWS: tl.constexpr = both.shape[0]
    TOKENS: tl.constexpr = both.shape[1]
    both = both.reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1).reshape(ROWS // 2, TOKENS, 2)
    gate, up = tl.split(tl.minimum(both, limit, tl.PropagateNan.ALL))
    gate = gate.to(dtype).to(tl.float32)
    up = tl.maximum(up, -limit, tl.PropagateNan.ALL).to(dtype).to(tl.float32)
    # exp(-gate), with what rounding its argument loses put back.
    power = gate * -_LOG2_E
    lost = tl.fma(power, -_LN_2_HIGH, -gate) - power * _LN_2_LOW
    decay = tl.exp2(power)
    return gate / (1 + tl.where(tl.abs(gate) < 80, tl.fma(decay, lost, decay), decay)) * up


@triton.jit
def _gap(first: tl.tensor, second: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """In elements, between addresses that are multiples of UNIT bytes."""
    gap = tl.multiple_of(second.to(tl.int64) - first.to(tl.int64), UNIT)
    return gap // (first.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def _choices_at(
    choices: tl.tensor,
    stride0: tl.tensor,
    stride1: tl.tensor,
    pair: tl.tensor,
    pairs: tl.tensor,
    chosen: tl.tensor,
) -> tl.tensor:
    token, place = (pair // chosen).to(tl.int64), (pair % chosen).to(tl.int64)
    return tl.load(choices + token * stride0 + place * stride1, pair < pairs, -1)


@triton.jit
def multiply(
    x: tl.tensor,
    x_stride0: tl.tensor,
    x_stride1: tl.tensor,
    weight: tl.tensor,
    weight_stride0: tl.tensor,
    weight_stride1: tl.tensor,
    scale: tl.tensor,
    scale_stride0: tl.tensor,
    scale_stride1: tl.tensor,
    up: tl.tensor,
    up_stride0: tl.tensor,
    up_stride1: tl.tensor,
    up_scale: tl.tensor,
    up_scale_stride0: tl.tensor,
    up_scale_stride1: tl.tensor,
    limit: tl.tensor,
    bias: tl.tensor,
    bias_stride0: tl.tensor,
    out: tl.tensor,
    out_stride0: tl.tensor,
    tokens: tl.tensor,
    inputs: tl.tensor,
    weight_columns: tl.tensor,
    scale_columns: tl.tensor,
    outputs: tl.tensor,
    choices: tl.tensor,
    choices_stride0: tl.tensor,
    choices_stride1: tl.tensor,
    chosen: tl.tensor,
    experts: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    pairs_a_row: tl.tensor,
    FP4: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    SLICES: tl.constexpr,
    FOLDS: tl.constexpr,
    BY_TWO: tl.constexpr,
    GAP_UNIT: tl.constexpr,
) -> None:
    """Weights are stacks. The expert is from `tiles`, or one pair's choice, or else the first.

    Row r of `out` is from row r // pairs_a_row of x. With `up`, it is silu(weight x) * up x,
    and the weights and scales start on multiples of GAP_UNIT bytes.
    """
    WIDTH: tl.constexpr = ROWS if up is None else ROWS // 2
    across = tl.cdiv(outputs, WIDTH)
    tile, first = tl.program_id(0) // across, tl.program_id(0) % across * WIDTH
    places = tl.arange(0, TOKENS)
    if tiles is not None:
        expert, count = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 2)
        if count <= 0:
            return
        is_token = places < count
        rows = tl.load(order + tl.load(tiles + 3 * tile + 1) + places, is_token, 0)
    elif choices is not None:
        expert = _choices_at(choices, choices_stride0, choices_stride1, tile, tile + 1, chosen)
        if (expert < 0) | (expert >= experts):
            return
        rows, is_token = tile + places, places == 0
    else:
        expert, rows = 0, tile.to(tl.int64) * TOKENS + places
        is_token = rows < tokens

    lines, expert = tl.arange(0, ROWS), tl.cast(expert, tl.int64)
    own = lines if up is None else lines // 16 * 8 + lines % 8
    # Rows past the end repeat the last, and are not stored.
    n = tl.minimum(first + own, outputs - 1).to(tl.int64)
    scaled = n if FP4 else n // 128
    weight_at = expert * weight_stride0 + n * weight_stride1
    scale_at = expert * scale_stride0 + scaled * scale_stride1
    if up is not None:
        # By arithmetic, since Triton forgets the alignment of what comes from `where`.
        is_up = lines // 8 % 2
        up_at = _gap(weight, up, GAP_UNIT) + expert * up_stride0 + n * up_stride1
        weight_at += is_up * (up_at - weight_at)
        up_at = _gap(scale, up_scale, GAP_UNIT) + expert * up_scale_stride0
        scale_at += is_up * (up_at + scaled * up_scale_stride1 - scale_at)
    weight, scale = weight + weight_at, scale + scale_at
    x += (rows // pairs_a_row).to(tl.int64) * x_stride0
    sizes = inputs, weight_columns, scale_columns
    total = _sum_along_k(
        x, is_token, x_stride1, weight, scale, *sizes, FP4, STEP, SLICES, FOLDS, BY_TWO
    )

    if up is not None:
        total = _gated(total, limit, out.dtype.element_ty)
    if bias is not None:
        total += tl.load(bias + n * bias_stride0).to(tl.float32)[:, None]
    written = first + tl.arange(0, WIDTH)[:, None]
    out += rows.to(tl.int64)[None, :] * out_stride0 + written
    tl.store(out, total, is_token[None, :] & (written < outputs))


@triton.jit
def sort_pairs(
    choices: tl.tensor,
    choices_stride0: tl.tensor,
    choices_stride1: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    pairs: tl.tensor,
    experts: tl.tensor,
    CHOSEN: tl.constexpr,
    TOKENS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A block lists one expert's pairs in `order`, and its (expert, first, count) in `tiles`.

    An expert whose pairs start at p has tiles from p // TOKENS + expert on. That leaves room for
    all, so no block waits for another. Spare tiles get a count of 0 or less.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, CHUNK)
    earlier = tl.zeros((CHUNK,), tl.int32)
    for at in range(0, pairs, CHUNK):
        chosen = _choices_at(choices, choices_stride0, choices_stride1, at + lanes, pairs, CHOSEN)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for at in range(0, pairs, CHUNK):
        chosen = _choices_at(choices, choices_stride0, choices_stride1, at + lanes, pairs, CHOSEN)
        is_own = (chosen == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(is_own) - 1, at + lanes, chosen == expert)
        end += tl.sum(is_own)
    count = tl.where(expert == experts - 1, pairs, end) // TOKENS - start // TOKENS + 1
    for at in range(0, count, CHUNK):
        tile, first = at + lanes, start + (at + lanes) * TOKENS
        entry = tiles + 3 * (start // TOKENS + expert + tile)
        tl.store(entry, expert, tile < count)
        tl.store(entry + 1, first, tile < count)
        tl.store(entry + 2, end - first, tile < count)


@triton.jit
def combine(
    results: tl.tensor,
    choices: tl.tensor,
    choices_stride0: tl.tensor,
    choices_stride1: tl.tensor,
    shares: tl.tensor,
    shares_stride0: tl.tensor,
    shares_stride1: tl.tensor,
    out: tl.tensor,
    out_stride0: tl.tensor,
    hidden: tl.tensor,
    experts: tl.tensor,
    CHOSEN: tl.constexpr,
    PLACES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A token's results times their shares, added in the order of the experts as on the CPU."""
    across = tl.cdiv(hidden, WIDTH)
    token = (tl.program_id(0) // across).to(tl.int64)
    columns = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)
    places = tl.arange(0, PLACES).to(tl.int64)
    choices += token * choices_stride0 + places * choices_stride1
    chosen = tl.load(choices, places < CHOSEN, -1)
    none = tl.cast(experts, tl.int64) * PLACES
    keys = tl.where((chosen >= 0) & (chosen < experts), chosen.to(tl.int64) * PLACES + places, none)
    total = tl.zeros((WIDTH,), tl.float32)
    for _ in tl.range(CHOSEN, loop_unroll_factor=min(PLACES, 8)):
        least = tl.min(keys)
        keys, place = tl.where(keys == least, none, keys), least % PLACES
        share = tl.load(shares + token * shares_stride0 + place * shares_stride1, least < none, 0.0)
        row = results + (token * CHOSEN + place) * hidden
        result = tl.load(row + columns, (least < none) & (columns < hidden), 0.0)
        total += result.to(tl.float32) * share.to(tl.float32)
    tl.store(out + token * out_stride0 + columns, total, columns < hidden)
