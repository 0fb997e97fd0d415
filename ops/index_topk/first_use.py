"""What index_topk must get right on a device before it is used there."""

from collections.abc import Iterator

from ..runtime.gating.case import DTYPE_NAMES, Case
from .cases import Topk


def cases() -> Iterator[Case]:
    for dtype, name in DTYPE_NAMES.items():
        yield Topk(4, 64, 128, 4400, 512, dtype).named(f"first-use/{name}")
        yield Topk(160, 64, 128, 300, 64, dtype).named(f"first-use/{name}-prefill")
