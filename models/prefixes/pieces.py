"""A run of a prompt's tokens, with what a cache gained from them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...ops.runtime.torch_private import tree_leaves
from ..growing import extend
from .forks import fork, holds_every_key


class Piece:
    """It holds its own keys and compressed keys, and a copy of every other state at its end."""

    def __init__(self, parent: "Piece | None", marks: Tensor, cache: Any) -> None:
        self.parent, self.marks = parent, marks.clone()
        self.start: int = parent.end if parent else 0
        self.end: int = self.start + len(marks)
        self._cache = fork(cache, lambda keys: keys[:, :, self.start :].clone())
        #: Where each stream's rows start and end. The parent's last may have been incomplete.
        self._rows: dict[tuple[int, str], range] = {}
        for index, streams, name in _streams(self._cache):
            first = max(parent._rows[index, name].stop - 1, 0) if parent else 0
            self._rows[index, name] = range(first, streams[name].shape[1])
            streams[name] = streams[name][:, first:].clone()
        held = tree_leaves([self.marks, *map(vars, self._cache.layers)])
        self.nbytes: int = sum(each.nbytes for each in held if isinstance(each, Tensor))

    def lineage(self) -> list["Piece"]:
        """From this one back to the prompt's first."""
        pieces = [self]
        while (parent := pieces[-1].parent) is not None:
            pieces.append(parent)
        return pieces

    def empty_cache(self) -> Any:
        """The cache at this piece's end, for `fill` to give its keys."""
        return fork(self._cache, lambda keys: keys[:, :, :0].clone())

    def fill(self, cache: Any) -> None:
        pieces = self.lineage()[::-1]
        for index, layer in enumerate(cache.layers):
            for piece in pieces if holds_every_key(layer) else ():
                own = piece._cache.layers[index]
                extend(cache, index, own.keys, own.values)
        for index, streams, name in _streams(cache):
            starts = [piece._rows[index, name].start for piece in pieces]
            ends = [*starts[1:], self._rows[index, name].stop]
            parts = (piece._cache.layers[index].compressed_states[name] for piece in pieces)
            cut = zip(parts, starts, ends, strict=True)
            streams[name] = torch.cat([part[:, : end - start] for part, start, end in cut], 1)


def _streams(cache: Any) -> Iterator[tuple[int, dict[str, Tensor], str]]:
    """Qwen4's and DeepSeek-V4's compressed keys, [B, blocks, D]."""
    for index, layer in enumerate(cache.layers):
        streams = getattr(layer, "compressed_states", {})
        yield from ((index, streams, name) for name in streams)
