"""What the packed matmuls must get right on a device before they are used there."""

from collections.abc import Iterator

from ..runtime.gating.case import DTYPE_NAMES, Case
from .cases import Linear
from .expert_cases import Experts


def cases() -> Iterator[Case]:
    """A decode step's tile, a prefill's, and the experts with and without sorting."""
    for dtype in DTYPE_NAMES:
        for format in ("fp8", "fp4"):
            yield Linear(format, dtype, 1, 4096, 32).named("first-use/decode")
            yield Linear(format, dtype, 1280, 256, 1024).named("first-use/prefill")
        for tokens in (1, 70):
            experts = Experts("fp4", dtype, tokens, 256, 128, experts=3, chosen=2)
            yield experts.named(f"first-use/{tokens}-tokens")
