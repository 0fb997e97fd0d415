"""What the packed matmuls must get right on a device before they are used there."""

from collections.abc import Iterator
from itertools import product

from ..runtime.gating.case import DTYPE_NAMES, Case
from .cases import Linear
from .expert_cases import Experts


def cases() -> Iterator[Case]:
    for dtype, tokens in product(DTYPE_NAMES, (1, 70)):
        name = f"first-use/{tokens}-tokens"
        yield from (Linear(each, dtype, tokens, 256, 128).named(name) for each in ("fp8", "fp4"))
        yield Experts("fp4", dtype, tokens, 256, 128, experts=3, chosen=2).named(name)
