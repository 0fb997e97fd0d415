"""What the hyper-connections must get right on a device before they are used there."""

from collections.abc import Iterator

from ..runtime.gating.case import DTYPE_NAMES, Case
from .cases import Hyper


def cases() -> Iterator[Case]:
    for dtype, name in DTYPE_NAMES.items():
        yield from Hyper((3, 4, 4096), dtype, eps=1e-6).named(f"first-use/{name}")
        yield from Hyper((80, 4, 256), dtype).named(f"first-use/{name}-prefill")
