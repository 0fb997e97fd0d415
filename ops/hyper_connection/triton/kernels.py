"""The hyper-connections: `project` and then `collapse` before a block, and `expand` after it.

`project` multiplies a tile of tokens by one part of the projection's columns, so that even one
token fills the chip. It leaves each part's logits and sum of squares. In `collapse`, the first
blocks add those up and run Sinkhorn's iterations in registers, while the others sum the streams.
"""

import triton
import triton.language as tl

from ...runtime.triton.exact import product


@triton.jit
def project(
    streams: tl.tensor,
    streams_stride0: tl.tensor,
    streams_stride1: tl.tensor,
    streams_stride2: tl.tensor,
    projection: tl.tensor,
    projection_stride0: tl.tensor,
    projection_stride1: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    N: tl.constexpr,
    LOGITS: tl.constexpr,
    PADDED_LOGITS: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`sums` is [tokens, parts, LOGITS + 1], with the squares last."""
    part = tl.program_id(0) % parts
    own = (tl.program_id(0) // parts).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    logits, steps = tl.arange(0, PADDED_LOGITS)[None, :], tl.cdiv(width, STEP)
    streams += own * streams_stride0
    projection += logits.to(tl.int64) * projection_stride0
    total = tl.zeros((TOKENS, PADDED_LOGITS), tl.float32)
    squares = tl.zeros((TOKENS,), tl.float32)
    for step in range(part, N * steps, parts):
        stream = tl.cast(step // steps, tl.int64)
        columns = (step % steps * STEP + tl.arange(0, STEP)).to(tl.int64)
        at = streams + stream * streams_stride1 + columns[None, :] * streams_stride2
        x = tl.load(at, (own < tokens) & (columns < width)[None, :], 0.0)
        at = projection + (stream * width + columns[:, None]) * projection_stride1
        weights = tl.load(at, (logits < LOGITS) & (columns < width)[:, None], 0.0)
        # Tensor cores truncate as they add. An fma keeps Triton from leaving the long sum to them.
        total = tl.fma(product(x, weights), 1.0, total)
        squares += tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)
    sums += (own * parts + part) * (LOGITS + 1)
    tl.store(sums + logits, total, (own < tokens) & (logits < LOGITS))
    tl.store(sums + LOGITS, squares[:, None], own < tokens)


@triton.jit
def _logits(
    token: tl.tensor, which: tl.tensor, given: tl.tensor, N: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    """For a list of tokens and of their logits: added up, normalised, scaled and shifted."""
    sums, parts, logits, width, norm_eps, base, base_stride, scale, scale_stride = given
    own = tl.arange(0, PARTS)[None, :]
    sums += (token.to(tl.int64)[:, None] * parts + own) * (logits + 1)
    total, squares = tl.zeros(sums.shape, tl.float32), tl.zeros(sums.shape, tl.float32)
    for first in range(0, parts, PARTS):
        total += tl.load(sums + first * (logits + 1) + which[:, None], first + own < parts, 0.0)
        squares += tl.load(sums + first * (logits + 1) + logits, first + own < parts, 0.0)
    which = which.to(tl.int64)
    factor = tl.load(scale + tl.minimum(which // N, 2) * scale_stride).to(tl.float32)
    shift = tl.load(base + which * base_stride).to(tl.float32)
    return tl.sum(total, 1) * tl.rsqrt(tl.sum(squares, 1) / (N * width) + norm_eps) * factor + shift


@triton.jit
def _sinkhorn(
    logits: tl.tensor, is_real: tl.tensor, iterations: tl.tensor, eps: tl.tensor
) -> tl.tensor:
    """Of [tokens, N, N] logits. The padding repeats real ones, and is kept at zero."""
    comb = tl.where(is_real, tl.exp(logits - tl.max(logits, 2, keep_dims=True)), 0.0)
    comb = tl.where(is_real, comb / tl.sum(comb, 2, keep_dims=True) + eps, 0.0)
    comb = tl.where(is_real, comb / (tl.sum(comb, 1, keep_dims=True) + eps), 0.0)
    for _ in range(1, iterations):
        comb = tl.where(is_real, comb / (tl.sum(comb, 2, keep_dims=True) + eps), 0.0)
        comb = tl.where(is_real, comb / (tl.sum(comb, 1, keep_dims=True) + eps), 0.0)
    return comb


@triton.jit
def _mix(
    mixing: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    given: tl.tensor,
    iterations: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    PADDED_N: tl.constexpr,
    PARTS: tl.constexpr,
    MIXED: tl.constexpr,
) -> None:
    """Writes post and comb for MIXED tokens."""
    CUBE: tl.constexpr = (MIXED, PADDED_N, PADDED_N)
    each = tl.arange(0, MIXED * PADDED_N * PADDED_N)
    own, i, j = first + each // (PADDED_N * PADDED_N), each // PADDED_N % PADDED_N, each % PADDED_N
    is_real = (i < N) & (j < N)
    token, row, column = tl.minimum(own, tokens - 1), tl.minimum(i, N - 1), tl.minimum(j, N - 1)
    post = 2 * tl.sigmoid(_logits(token, N + column, given, N, PARTS))
    comb = _logits(token, (2 + row) * N + column, given, N, PARTS)
    comb = _sinkhorn(comb.reshape(CUBE), is_real.reshape(CUBE), iterations, eps)
    mixing += own.to(tl.int64) * (N + N * N) + j
    tl.store(mixing, post, (own < tokens) & is_real & (i == 0))
    tl.store(mixing + (1 + i) * N, comb.reshape(each.shape), (own < tokens) & is_real)


@triton.jit
def _streams_at(at: tl.tensor, stride: tl.tensor, is_real: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """A tuple of rows, so that a thread has the same columns of each."""
    rows = ()
    for _ in tl.static_range(N):
        rows += (tl.load(at, is_real, 0.0).to(tl.float32),)
        at += stride
    return rows


@triton.jit
def collapse(
    streams: tl.tensor,
    streams_stride0: tl.tensor,
    streams_stride1: tl.tensor,
    streams_stride2: tl.tensor,
    sums: tl.tensor,
    base: tl.tensor,
    base_stride0: tl.tensor,
    scale: tl.tensor,
    scale_stride0: tl.tensor,
    out: tl.tensor,
    mixing: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    iterations: tl.tensor,
    norm_eps: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    PADDED_N: tl.constexpr,
    LOGITS: tl.constexpr,
    PARTS: tl.constexpr,
    MIXED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A block mixes MIXED tokens, or sums WIDTH columns of one. It adds PARTS parts at once."""
    given = sums, parts, LOGITS, width, norm_eps, base, base_stride0, scale, scale_stride0
    block = tl.program_id(0)
    if mixing is not None:
        if block < tl.cdiv(tokens, MIXED):
            _mix(mixing, block * MIXED, tokens, given, iterations, eps, N, PADDED_N, PARTS, MIXED)
            return
        block -= tl.cdiv(tokens, MIXED)

    across = tl.cdiv(width, WIDTH)
    token = (block // across).to(tl.int64)
    columns = (block % across * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)
    streams += token * streams_stride0 + columns * streams_stride2
    rows = _streams_at(streams, streams_stride1, columns < width, N)
    each = tl.arange(0, PADDED_N)
    gates = tl.sigmoid(_logits(token + 0 * each, tl.minimum(each, N - 1), given, N, PARTS)) + eps
    total = tl.zeros((WIDTH,), tl.float32)
    for i in tl.static_range(N):
        total = tl.fma(rows[i], tl.sum(tl.where(each == i, gates, 0.0)), total)
    tl.store(out + token * width + columns, total, columns < width)


@triton.jit
def expand(
    streams: tl.tensor,
    streams_stride0: tl.tensor,
    streams_stride1: tl.tensor,
    streams_stride2: tl.tensor,
    update: tl.tensor,
    update_stride0: tl.tensor,
    update_stride1: tl.tensor,
    post: tl.tensor,
    post_stride0: tl.tensor,
    post_stride1: tl.tensor,
    comb: tl.tensor,
    comb_stride0: tl.tensor,
    comb_stride1: tl.tensor,
    comb_stride2: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A block reads WIDTH columns of one token's streams, and writes them in each new stream."""
    across = tl.cdiv(width, WIDTH)
    token = (tl.program_id(0) // across).to(tl.int64)
    columns = (tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)
    is_real = columns < width
    change = tl.load(update + token * update_stride0 + columns * update_stride1, is_real)
    streams += token * streams_stride0 + columns * streams_stride2
    rows = _streams_at(streams, streams_stride1, is_real, N)
    post += token * post_stride0
    comb += token * comb_stride0
    totals = ()
    for _ in tl.static_range(N):
        total, entry = change.to(tl.float32) * tl.load(post).to(tl.float32), comb
        for i in tl.static_range(N):
            total = tl.fma(rows[i], tl.load(entry).to(tl.float32), total)
            entry += comb_stride1
        totals += (total,)
        post += post_stride1
        comb += comb_stride2
    # Last, since no load can move ahead of a store.
    for j in tl.static_range(N):
        tl.store(out + (token * N + j) * width + columns, totals[j], is_real)
