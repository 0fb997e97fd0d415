"""The stand-in of a decoder: it gives each sequence what that gets alone, or refuses by name."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ...ops.runtime.library.selection import host_reads
from ...ops.runtime.torch_private import assert_async
from ..rope import depends_on_length
from .arguments import unknown_arguments
from .branches import Branches
from .call import Call, by_name, positional_names
from .fallbacks import Fallbacks
from .layout import Layout
from .markers import MARKERS, read_layout
from .one_by_one import run_in_groups
from .stand_in import StandIn
from .tracing import is_opaque, may_hold, refuse_where
from .wrappers import is_sharded

#: The caches on an accelerator in which no padding is known to follow a token.
_UNBROKEN = weakref.WeakSet[Cache]()


class DecoderStandIn(StandIn):
    """A family says what its layers cannot do, and runs the rest."""

    def __init__(
        self, layer: Any, previous: Callable[..., Any] | None, fallbacks: Fallbacks | None = None
    ) -> None:
        super().__init__(layer, previous, fallbacks)
        self.names = positional_names(layer)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = by_name(self.names, args, kwargs)
        if given is None or not (call := Call(self.layer, given)).has_tokens:
            return self.stock(*args, **kwargs)
        layout = read_layout(call)
        if layout.starts is not None:
            call = without_cache(call)
            if reason := self._cannot_pack(call, layout):
                if not is_opaque(layout.starts):
                    return self.one_by_one(call, layout, f"packed sequences with {reason}")
                message = f"one compiled graph cannot take packed sequences with {reason}"
                refuse_where(layout.later_starts(), message)
                call, layout = Call(self.layer, given), Layout(layout.valid)
        if layout.valid is not None and (reason := self.cannot_skip_gaps(call, layout)):
            if call.needs_cache or is_opaque(layout.valid):
                _refuse_gaps(call, layout, f"{gap_refusal(reason)}, or use_cache=False")
            elif may_hold(layout.gap_ends()):
                return self.one_by_one(call, layout, f"padding between tokens with {reason}")
        elif _is_remembered(call):
            _UNBROKEN.add(call.cache)
        return self.run_batch(call.changed(*MARKERS), layout)

    def cannot_pack(self, call: Call, layout: Layout) -> str | None:
        """Why the layers would let this call's packed sequences run together."""
        raise NotImplementedError

    def cannot_skip_gaps(self, call: Call, layout: Layout) -> str | None:
        """Why padding between a sequence's tokens would change the later ones."""
        raise NotImplementedError

    def least_trunk(self, call: Call) -> int | None:
        """How much of a text must share a row with its branches. None if the layers cannot."""
        raise NotImplementedError

    def branch_masks(self, call: Call, row: Branches) -> dict[str, Any]:
        """The `attention_mask` of such a row."""
        raise NotImplementedError

    def run_batch(self, call: Call, layout: Layout) -> Any:
        """The call has lost its markers."""
        raise NotImplementedError

    def _cannot_pack(self, call: Call, layout: Layout) -> str | None:
        if depends_on_length(call.decoder):
            return "a rope whose frequencies depend on the length"
        if unknown := unknown_arguments(call.given):
            return f"the unknown argument {unknown}"
        return self.cannot_pack(call, layout)

    def one_by_one(self, call: Call, layout: Layout, subject: str) -> Any:
        if unknown := unknown_arguments(call.given):
            raise ValueError(f"the sequences cannot be kept apart because of {unknown}")
        if call.option("output_attentions"):
            raise ValueError("output_attentions needs these sequences in rows of their own")
        if not isinstance(call.mask, Tensor | None):
            raise ValueError(f"a prepared attention_mask cannot be cut up for {subject}")
        if is_sharded(self.layer):
            # Ranks would call each layer a different number of times.
            raise ValueError(f"{subject} cannot run on a sharded model")
        self.fallbacks.tell(f"prefillkit runs one sequence at a time because of {subject}")
        return run_in_groups(call, layout, lambda each, _: self.run(**each.given))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.names = positional_names(self.layer)


def gap_refusal(reason: str) -> str:
    return (
        f"attention_mask has padding between a sequence's tokens, which {reason} cannot skip; "
        "expected padding only on the left of a sequence"
    )


def _refuse_gaps(call: Call, layout: Layout, message: str) -> None:
    """The usual gap is a prompt that is padded on the right, and shows in its first decode step.
    So only after a prompt that cannot cause one is a step's check left to the device."""
    gaps = layout.gap_ends()
    if not _is_remembered(call):
        refuse_where(gaps, message)
    elif call.is_device_step and call.cache in _UNBROKEN:
        assert_async(~gaps.any(), message)
    elif may_hold(layout.late_padding()):
        _UNBROKEN.discard(call.cache)
        refuse_where(gaps, message)
    else:
        _UNBROKEN.add(call.cache)


def _is_remembered(call: Call) -> bool:
    tokens = call.tokens
    return isinstance(call.cache, Cache) and not (host_reads(tokens) or is_opaque(tokens))


def without_cache(call: Call) -> Call:
    if call.given.get("use_cache"):
        # Only here would transformers' own attention have kept the sequences apart.
        if "flash" not in call.attention and not call.has_prepared_mask:
            raise ValueError("packed sequences came with use_cache=True, expected use_cache=False")
        if not torch.compiler.is_compiling():
            warnings.warn("a call with packed sequences returns no cache", stacklevel=1)
    return call.changed(use_cache=False)
