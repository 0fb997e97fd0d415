"""What a decoder's rope depends on."""

from typing import Any


def follows_length(rotary: object) -> bool:
    """Whether this module chooses its frequencies by the longest position in a call."""
    kind = getattr(rotary, "rope_type", "default")
    kinds = kind.values() if isinstance(kind, dict) else [kind]
    return any("dynamic" in each or each == "longrope" for each in kinds)


def depends_on_length(decoder: Any) -> bool:
    return follows_length(getattr(decoder, "rotary_emb", None))
