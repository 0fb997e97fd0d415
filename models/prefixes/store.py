"""Caches of earlier prompts, from which later ones resume.

A recurrent state cannot be cropped, so a prompt is run and stored in pieces, each with the states
at its end. Pieces form a tree, in which prompts share what they have in common.
"""

import threading
import weakref
from collections import OrderedDict
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import DynamicCache

from ..caches import CACHE_KEYWORD, HELD_TOKENS, OWN_OFFSET
from ..growing import reserving
from ..plain_values import as_count
from .fingerprint import fingerprint
from .pieces import Piece
from .prompt import Prompt
from .subject import language_model, no_rows, why_not_shared

#: The states take about as much memory as this many tokens' keys.
_LONGEST_PIECE = 2048
#: Prompts mostly differ near their ends, so pieces also end this far from there.
_FROM_THE_END = (128, 384, 1152)
#: A shorter piece would save less than it costs.
_SHORTEST_PIECE = 32


class PrefixCache:
    """Remembers prompts, so that a patched model runs no text twice. Threads may share it.

    It forgets them all when the model's weights, adapters, hooks, dtype or config change. A write
    that torch cannot see, as through `.data`, may go unnoticed: call `clear` after one.

    Args:
        max_bytes: beyond this, it drops what was used least recently.
    """

    def __init__(self, model: Any, max_bytes: int = 1 << 30) -> None:
        self._model, self._inner = model, language_model(model)
        self._max_bytes = as_count("max_bytes", max_bytes, 0)
        self._lock = threading.Lock()
        #: Oldest first. A piece is always newer than its children, so they go before it.
        self._pieces = OrderedDict[Piece, None]()
        self._fingerprint: object = None
        # A fused optimiser does not count as a write to the weights.
        hook = register_optimizer_step_post_hook(partial(_after_step, weakref.ref(self)))
        weakref.finalize(self, hook.remove)

    @property
    def nbytes(self) -> int:
        """How much memory it holds."""
        with self._lock:
            return sum(piece.nbytes for piece in self._pieces)

    def clear(self) -> None:
        with self._lock:
            self._pieces, self._fingerprint = OrderedDict(), None

    @torch.no_grad()
    def prefill(self, input_ids: Tensor, **other_inputs: Any) -> Any:
        """A cache of all but the last token, for `generate`. It is the caller's to change.

        Args:
            input_ids: [1, T].
            other_inputs: what a tokenizer or a processor gives with them, such as images.
        """
        if self._inner.training:
            raise ValueError("the model is training, expected model.eval()")
        if reason := why_not_shared(self._model):
            raise ValueError(f"prefixes cannot be shared because of {reason}")
        prompt, current = Prompt(self._inner, input_ids, other_inputs), fingerprint(self._inner)
        with self._lock:
            if current != self._fingerprint:
                self._pieces, self._fingerprint = OrderedDict(), current
            pieces = self._pieces
            last, common = _longest_match(pieces, prompt.marks)
            _touch(pieces, last)
        cache = last.empty_cache() if last else DynamicCache(config=self._inner.config)
        # With room for an answer.
        with reserving(cache, prompt.length + prompt.length // 8):
            if last:
                last.fill(cache)
            is_kept, options = True, {CACHE_KEYWORD: cache, "logits_to_keep": no_rows(input_ids)}
            for start, end in pairwise(_cuts(prompt, last.end if last else 0, common)):
                self._model(**prompt.piece(start, end), **options, use_cache=True)
                if is_kept:
                    last = Piece(last, prompt.marks[start:end], cache)
                    is_kept = self._keep(pieces, last)
        setattr(cache, OWN_OFFSET, prompt.rope_deltas)
        setattr(cache, HELD_TOKENS, input_ids[:, :-1].clone())
        return cache

    def _keep(self, pieces: OrderedDict[Piece, None], new: Piece) -> bool:
        """`pieces` are no longer the store's if it has been cleared meanwhile."""
        if sum(piece.nbytes for piece in new.lineage()) > self._max_bytes:
            return False
        with self._lock:
            _touch(pieces, new)
            excess = sum(piece.nbytes for piece in pieces) - self._max_bytes
            while excess > 0:
                excess -= pieces.popitem(last=False)[0].nbytes
        return True


def _touch(pieces: OrderedDict[Piece, None], last: Piece | None) -> None:
    """This also brings back any of its lineage that another thread has dropped."""
    for piece in last.lineage() if last else ():
        pieces[piece] = None
        pieces.move_to_end(piece)


def _longest_match(pieces: OrderedDict[Piece, None], marks: Tensor) -> tuple[Piece | None, int]:
    """The last piece that a prompt can resume from, and how far it agrees with any earlier one."""
    ends: dict[Piece | None, int] = {None: 0}
    common = 0
    for piece in reversed(pieces):
        if piece.parent in ends:
            own = marks[piece.start : piece.end]
            same = piece.start + int((own == piece.marks[: len(own)]).cumprod(0).sum())
            common = max(common, same)
            if same == piece.end:
                ends[piece] = same
    return max(ends, key=ends.__getitem__), common


def _cuts(prompt: Prompt, start: int, common: int) -> list[int]:
    """Where the new pieces start and end. The next prompt may well leave at `common` too."""
    end = prompt.length
    near_the_end = (end - distance for distance in _FROM_THE_END)
    cuts = {start, end}
    for wish in (common, *near_the_end, *range(start, end, _LONGEST_PIECE)):
        cut = prompt.cut_before(wish)
        if start < cut < end and all(abs(cut - other) >= _SHORTEST_PIECE for other in cuts):
            cuts.add(cut)
    return sorted(cuts)


def _after_step(owner: Any, optimizer: torch.optim.Optimizer, *_: object) -> None:
    if (store := owner()) is not None and store.nbytes:
        stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if not stepped.isdisjoint(map(id, store._model.parameters())):
            store.clear()
