"""What a decoder's rope depends on."""

from typing import Any


def depends_on_length(decoder: Any) -> bool:
    """Whether it chooses its frequencies by the longest position in a call."""
    kind = getattr(getattr(decoder, "rotary_emb", None), "rope_type", "default")
    kinds = kind.values() if isinstance(kind, dict) else [kind]
    return any("dynamic" in each or each == "longrope" for each in kinds)
