"""What the packed matmuls must get right on a device before they are used there."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from ..runtime.gating.case import DTYPE_NAMES, Case
from .cases import Linear
from .expert_cases import Grouped


def cases() -> Iterator[Case]:
    """A decode step's tile, and a prefill's."""
    for dtype, format in product(DTYPE_NAMES, ("fp8", "fp4")):
        decode = Linear(format, dtype, 1, 4096, 32)
        yield decode.named("first-use/decode")
        yield decode.named("first-use/gated", partial(decode.gated, 1.3))
        yield Linear(format, dtype, 1280, 256, 1024).named("first-use/prefill")
        yield Grouped(format, dtype, 1, 4096, 128, 2, 2).named("first-use/decode")
        yield Grouped(format, dtype, 450, 256, 128, 40, 6).named("first-use/prefill")
