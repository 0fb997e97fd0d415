"""What sparse_attention must get right on a device before it is used there."""

from collections.abc import Iterator
from dataclasses import replace

from ..runtime.gating.case import DTYPE_NAMES, Case
from .cases import Attention


def cases() -> Iterator[Case]:
    for dtype, name in DTYPE_NAMES.items():
        # With enough queries to fill a GPU, a block takes all of a query's heads.
        prefill = Attention(100, 64, 64, dtype, window=12, chosen=20, hides=True)
        specs = {
            "64-heads": prefill,
            "32-heads": replace(prefill, heads=32, selector="range", entries=30),
            "decode": Attention(2, 16, 512, dtype, window=70, chosen=200),
        }
        yield from (spec.named(f"first-use/{name}-{kind}") for kind, spec in specs.items())
