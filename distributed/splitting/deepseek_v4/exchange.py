"""The global half of an attention layer: every rank writes the whole cache.

A layer caches a sliding window of KV rows, and up to two compressed streams: the compressor's and
the indexer's. A stream pools each `rate` tokens into an entry, and keeps as its tail the raw rows
that the next entry will need. Streams count tokens and skip padding; the window counts columns.

"hidden" gathers the layer's input, and every rank does all of that work. With "boundary" each
piece does its own part, and sends its last window of rows, its share of the tail and its entries.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticSlidingWindowLayer
from transformers.masking_utils import create_compression_mask

from ....models.deepseek_v4.masks import has_compressors
from ....models.deepseek_v4.norms import Rotation
from ....models.deepseek_v4.streams import (
    compress,
    extend_stream,
    kv_rows,
    overlap_of,
    project,
    streams_of,
)
from ..family import Prefill
from ..segments import Piece


@dataclass(frozen=True)
class Context:
    """What this rank's queries can see."""

    windows: list[Tensor]  # for each local piece, [B, rows, D] ending with the piece's last row
    streams: dict[str, Tensor]  # [B, entries, D], as wide as in one process


class CacheWriter:
    def __init__(self, decoder: Any, prefill: Prefill) -> None:
        self._rotary_emb = decoder.rotary_emb
        self.window: int = decoder.config.sliding_window
        self._prefill = prefill
        self._segments = prefill.segments
        self._cache = prefill.cache
        if has_compressors(decoder.config):
            new_columns = prefill.valid[:, prefill.past :, None]
            # Its width tells the cache how many entries to make room for.
            self._compression_mask = create_compression_mask(
                decoder.config, new_columns, prefill.valid, prefill.cache
            )
            # counts[b, i] is how many tokens sequence b has before new column i.
            self.counts = self._compression_mask[:, -(self._segments.length + 1) :]
            self._counts_at_bounds = self.counts[:, self._segments.bounds].cpu()

    def write(self, attention: Any, hidden: Tensor, rotation: Rotation) -> Context:
        layer = self._cache.layers[attention.layer_idx]
        # A cache that can roll back, or has no window, keeps every row, so it needs every row.
        keeps_rows = not layer.is_sliding or self._cache.is_recording_past(attention.layer_idx)
        if self._prefill.exchange == "hidden" or keeps_rows:
            hidden = self._segments.gather(hidden)
            positions = self._prefill.position_ids
            rotation = self._rotary_emb(hidden, positions, attention.rope_layer_type)
            write_window, write_stream = self._whole_window, self._whole_stream
        else:
            write_window, write_stream = self._boundary_window, self._boundary_stream

        rows = kv_rows(attention, hidden, rotation)
        streams = streams_of(attention).items()
        return Context(
            write_window(attention, rows),
            {name: write_stream(name, module, hidden) for name, module in streams},
        )

    def _whole_window(self, attention: Any, rows: Tensor) -> list[Tensor]:
        cached = self._append_rows(attention.layer_idx, rows)
        rows = torch.cat([cached, rows], dim=1)
        return [rows[:, : cached.shape[1] + piece.end] for piece in self._segments.mine]

    def _boundary_window(self, attention: Any, rows: Tensor) -> list[Tensor]:
        # Attention needs one row fewer, but a static cache stores a full window.
        window = self.window
        halos = self._segments.halos(rows, window)
        cached = self._append_rows(attention.layer_idx, torch.cat(halos, dim=1)[:, -window:])
        # Earlier halos leave gaps between them, but only beyond the window of any query here.
        pieces = zip(self._segments.mine, self._segments.split(rows), strict=True)
        return [torch.cat([cached, *halos[: piece.index], own], dim=1) for piece, own in pieces]

    def _append_rows(self, layer_idx: int, last_rows: Tensor) -> Tensor:
        """Advance the window by the whole prefill, and return the rows that it held before."""
        _, first_column = self._cache.get_mask_sizes(last_rows.shape[1], layer_idx)
        keys, _ = self._cache.update(last_rows[:, None], last_rows[:, None], layer_idx)
        if skipped := self._segments.length - last_rows.shape[1]:
            layer: Any = self._cache.layers[layer_idx]
            if isinstance(layer, StaticSlidingWindowLayer):
                layer.cumulative_length_int += skipped
            else:
                layer.cumulative_length += skipped
        return keys[:, 0, : self._prefill.past - first_column]

    def _whole_stream(self, name: str, module: Any, hidden: Tensor) -> Tensor:
        return extend_stream(name, module, hidden, self._compression_mask, self._cache)

    def _boundary_stream(self, name: str, module: Any, hidden: Tensor) -> Tensor:
        segments, rate = self._segments, module.compress_rate
        raw = segments.split(project(module, hidden))
        tails = self._exchange_tails(name, module, list(raw))

        entries = []
        for piece, rows in zip(segments.mine, raw, strict=True):
            if piece.size:
                counts = self.counts[:, piece.start : piece.end + 1]
                entries.append(compress(module, rows, counts, tails.at(piece.start))[0])
            else:
                entries.append(rows[..., : module.head_dim])
        sizes = [-(-piece.size // rate) for piece in segments.pieces]
        entries = segments.exchange(entries, sizes)

        # A piece's last entry may be unfinished. The piece that finishes it sends it again.
        finished = self.counts // rate - self.counts[:, :1] // rate
        slots = [
            _run(finished[:, piece.start], size, below=finished[:, piece.end])
            for piece, size in zip(segments.pieces, sizes, strict=True)
        ]
        merged = _place(torch.cat(entries, 1), torch.cat(slots, 1), -(-segments.length // rate))
        return self._cache.update_compressed_states(
            merged,
            module.layer_idx,
            self._compression_mask,
            segments.length,
            group_size=rate,
            name=name,
            tail=tails.at(segments.length),
        )

    def _exchange_tails(self, name: str, module: Any, raw: list[Tensor]) -> "_Tails":
        """Send each piece's share of the tail at its end, which covers its share of later ones."""
        rate, overlap = module.compress_rate, overlap_of(module)
        bounds = self._counts_at_bounds
        in_tail = torch.minimum(bounds.diff(dim=1), overlap * rate + bounds[:, 1:] % rate)
        sizes = in_tail.amax(0).tolist()
        ends = [
            self._last_tokens(piece, rows, sizes[piece.index])
            for piece, rows in zip(self._segments.mine, raw, strict=True)
        ]
        rows = self._segments.exchange(ends, sizes)
        tokens = [self._last_token_indices(p, sizes[p.index]) for p in self._segments.pieces]

        cached = self._cache.get_compression_tail(module.layer_idx, name)
        if cached is not None:
            first = (self.counts[:, 0] // rate - overlap) * rate
            rows.append(cached)
            tokens.append(_run(first, cached.shape[1], below=self.counts[:, 0]))
        return _Tails(torch.cat(rows, 1), torch.cat(tokens, 1), self.counts, rate, overlap)

    def _last_token_indices(self, piece: Piece, count: int) -> Tensor:
        """Each sequence's last `count` tokens in the piece, with -1 where it has fewer."""
        end = self.counts[:, piece.end]
        tokens = _run(end - count, count, below=end)
        return tokens.masked_fill(tokens < self.counts[:, piece.start, None], -1)

    def _last_tokens(self, piece: Piece, rows: Tensor, count: int) -> Tensor:
        counts_after = self.counts[:, piece.start + 1 : piece.end + 1].contiguous()
        columns = torch.searchsorted(counts_after, self._last_token_indices(piece, count) + 1)
        return rows.take_along_dim(columns[..., None], dim=1)


@dataclass(frozen=True)
class _Tails:
    """The raw rows from which a stream's tail at any piece's bound can be rebuilt."""

    rows: Tensor  # [B, R, width]
    tokens: Tensor  # [B, R]: each row's index in its sequence, or a negative number
    counts: Tensor
    rate: int
    overlap: int

    def at(self, column: int) -> Tensor:
        count = self.counts[:, column, None]
        slots = self.tokens - (count // self.rate - self.overlap) * self.rate
        slots = slots.masked_fill((self.tokens < 0) | (self.tokens >= count), -1)
        return _place(self.rows, slots, (1 + self.overlap) * self.rate)


def _run(first: Tensor, size: int, below: Tensor) -> Tensor:
    """[B, size] numbers that count up from `first`, with -1 for those that reach `below`."""
    numbers = first[:, None] + torch.arange(size, device=first.device)
    return numbers.masked_fill(numbers >= below[:, None], -1)


def _place(rows: Tensor, slots: Tensor, size: int) -> Tensor:
    """[B, size, width] zeros, with each row in its slot. A negative slot drops its row."""
    slots = slots.masked_fill(slots < 0, size)[..., None].expand_as(rows)
    placed = rows.new_zeros(rows.shape[0], size + 1, rows.shape[2]).scatter_(1, slots, rows)
    return placed[:, :size].contiguous()
