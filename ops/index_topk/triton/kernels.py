"""The indexer in two launches for each tile of queries: their scores, and then their choices.

`score` keeps a tile of keys on the chip and streams queries past it. The heads' products never
leave the registers. A score is stored as an unsigned rank that orders as the floats do.

`select` gives a block to each query. It finds the k-th rank bit by bit in registers, and writes the
rows that reach it in their own order, so nothing is sorted. A row longer than CHUNK is first
thinned: the k-th of the lanes' maxima is no higher than the k-th of all, and few ranks reach it.
"""

import triton
import triton.language as tl

from ...runtime.triton.exact import product


@triton.jit
def _range_of(
    key_range: tl.tensor, stride0: tl.tensor, stride1: tl.tensor, query: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    """Held within the keys, since the host has not seen it."""
    key_range += query.to(tl.int64) * stride0
    end = tl.minimum(tl.maximum(tl.load(key_range + stride1), 0), rows)
    return tl.minimum(tl.maximum(tl.load(key_range), 0), end).to(tl.int32), end.to(tl.int32)


@triton.jit
def _rank_of(score: tl.tensor) -> tl.tensor:
    """Never 0, which stands for no key. The two zeros tie, and NaN is highest, as in torch."""
    bits = tl.where(score == 0, 0.0, score).to(tl.int32, bitcast=True)
    return tl.where(score != score, -1, bits ^ (bits >> 31 | -(2**31)))


@triton.jit
def score(
    q: tl.tensor,
    q_stride0: tl.tensor,
    q_stride1: tl.tensor,
    keys: tl.tensor,
    keys_stride0: tl.tensor,
    weights: tl.tensor,
    weights_stride0: tl.tensor,
    weights_stride1: tl.tensor,
    key_range: tl.tensor,
    key_range_stride0: tl.tensor,
    key_range_stride1: tl.tensor,
    ranks: tl.tensor,
    ranks_stride0: tl.tensor,
    queries: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    """A query's row of `ranks` starts at the start of its range."""
    across = tl.cdiv(rows, KEYS)
    first_key = tl.program_id(0) % across * KEYS
    group = tl.minimum(tl.program_id(0) // across * QUERIES + tl.arange(0, QUERIES), queries - 1)
    starts, ends = _range_of(key_range, key_range_stride0, key_range_stride1, group, rows)
    # A query that has no more than k keys takes them all.
    is_met = (starts - KEYS < first_key) & (ends > first_key) & (ends - starts > k)
    first, last = tl.min(tl.where(is_met, group, queries)), tl.max(tl.where(is_met, group, -1))
    if first > last:
        return

    own, channels = first_key + tl.arange(0, KEYS), tl.arange(0, PADDED_SIZE)
    keys += own.to(tl.int64)[:, None] * keys_stride0 + channels[None, :]
    tile = tl.load(keys, (own < rows)[:, None] & (channels < SIZE)[None, :], 0.0)
    for query in range(first, last + 1):
        start, end = _range_of(key_range, key_range_stride0, key_range_stride1, query, rows)
        wide, total = tl.cast(query, tl.int64), tl.zeros((KEYS,), tl.float32)
        for head in range(0, HEADS, HEADS_AT_ONCE):
            heads = (head + tl.arange(0, HEADS_AT_ONCE)).to(tl.int64)[None, :]
            at = q + wide * q_stride0 + heads * q_stride1 + channels[:, None]
            dots = product(tile, tl.load(at, (heads < HEADS) & (channels < SIZE)[:, None], 0.0))
            at = weights + wide * weights_stride0 + heads * weights_stride1
            factors = tl.load(at, heads < HEADS, 0.0).to(tl.float32)
            terms = tl.maximum(dots, 0.0, tl.PropagateNan.ALL) * factors
            total += tl.sum(tl.where(heads < HEADS, terms, 0.0), 1)
        at = ranks + wide * ranks_stride0 + (own - start)
        tl.store(at, _rank_of(total), (own >= start) & (own < end))


@triton.jit
def _chunk(row: tl.tensor, at: tl.tensor, length: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Zeros past the end. Rows are padded, so that they load as whole vectors."""
    places = at + tl.arange(0, CHUNK)
    values = tl.load(row + places, places < tl.cdiv(length, 4) * 4, 0)
    return tl.where(places < length, values, 0).to(tl.uint32, bitcast=True)


@triton.jit
def _reaching(bar: tl.tensor, held: tl.tensor, row: tl.tensor, length: tl.tensor) -> tl.tensor:
    """How many ranks do, of a row whose first chunk is held in registers."""
    CHUNK: tl.constexpr = held.shape[0]
    counts = (held >= bar).to(tl.int32)
    for at in range(CHUNK, length, CHUNK):
        counts += (_chunk(row, at, length, CHUNK) >= bar).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _bar(held: tl.tensor, row: tl.tensor, length: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A rank that k or more reach, and at most k pass. It is 1 if there are fewer than k."""
    bar, bit = tl.full((), 0, tl.uint32), tl.full((), 2**31, tl.uint32)
    while bit != 0:
        count = _reaching(bar | bit, held, row, length)
        bar = tl.where(count >= k, bar | bit, bar)
        bit = tl.where(count == k, 0, bit >> 1)
    return tl.maximum(bar, 1)


@triton.jit
def _thin(
    row: tl.tensor,
    length: tl.tensor,
    kept: tl.tensor,
    places: tl.tensor,
    k: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Copies the ranks that could be chosen, with their places, and counts them."""
    best = tl.zeros((CHUNK,), tl.uint32)
    for at in range(0, length, CHUNK):
        best = tl.maximum(best, _chunk(row, at, length, CHUNK))
    floor, count = _bar(best, row, 0, k), 0
    for at in range(0, length, CHUNK):
        ranks = _chunk(row, at, length, CHUNK)
        is_kept = (ranks >= floor).to(tl.int32)
        to = count + tl.cumsum(is_kept) - 1
        tl.store(kept + to, ranks.to(tl.int32, bitcast=True), ranks >= floor)
        tl.store(places + to, at + tl.arange(0, CHUNK), ranks >= floor)
        count += tl.sum(is_kept)
    tl.debug_barrier()
    return count


@triton.jit
def select(
    ranks: tl.tensor,
    ranks_stride0: tl.tensor,
    kept: tl.tensor,
    places: tl.tensor,
    key_range: tl.tensor,
    key_range_stride0: tl.tensor,
    key_range_stride1: tl.tensor,
    out: tl.tensor,
    out_stride0: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """`kept` and `places` are laid out like `ranks`."""
    query, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    start, end = _range_of(key_range, key_range_stride0, key_range_stride1, query, rows)
    length, offset = end - start, query * ranks_stride0
    out += query * out_stride0
    if length <= k:
        for at in range(0, k, CHUNK):
            place = at + lanes
            tl.store(out + place, tl.where(place < length, start + place, -1), place < k)
        return

    row, is_thinned = ranks + offset, length > CHUNK
    if is_thinned:
        length = _thin(row, length, kept + offset, places + offset, k, CHUNK)
        row = kept + offset
    held = _chunk(row, 0, length, CHUNK)
    bar = _bar(held, row, length, k)
    # The highest rank has no successor.
    ties_wanted = k - tl.where(bar + 1 == 0, 0, _reaching(bar + 1, held, row, length))
    above, ties = 0, 0
    for at in range(0, length, CHUNK):
        own, place = _chunk(row, at, length, CHUNK), at + lanes
        if is_thinned:
            place = _chunk(places + offset, at, length, CHUNK).to(tl.int32)
        # One scan counts both, in the halves of a word.
        marks = (own > bar).to(tl.int32) + ((own == bar).to(tl.int32) << 16)
        seen, total = tl.cumsum(marks), tl.sum(marks)
        ties_seen = ties + (seen >> 16)
        to = above + (seen & 0xFFFF) + tl.minimum(ties_seen, ties_wanted) - 1
        tl.store(out + to, start + place, (own > bar) | (own == bar) & (ties_seen <= ties_wanted))
        above, ties = above + (total & 0xFFFF), ties + (total >> 16)
