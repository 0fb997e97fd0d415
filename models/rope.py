"""What a decoder's rope depends on."""

from collections.abc import Iterator
from typing import Any


def _rescales(kind: str) -> bool:
    return "dynamic" in kind or kind == "longrope"


def follows_length(rotary: object) -> bool:
    """Whether this module chooses its frequencies by the longest position in a call."""
    kind = getattr(rotary, "rope_type", "default")
    return any(map(_rescales, kind.values() if isinstance(kind, dict) else [kind]))


def depends_on_length(decoder: Any) -> bool:
    return follows_length(getattr(decoder, "rotary_emb", None))


def rescaling_lengths(rotary: Any) -> Iterator[tuple[str, int]]:
    """Of a module with several ropes: each such kind, and the length past which it changes."""
    for name, kind in rotary.rope_type.items():
        if kind == "longrope":
            yield kind, rotary.config.rope_parameters[name]["original_max_position_embeddings"]
        elif _rescales(kind):
            yield kind, rotary.config.max_position_embeddings
