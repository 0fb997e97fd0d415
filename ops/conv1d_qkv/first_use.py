"""What the convolution must get right on a device before it is used there."""

from collections.abc import Iterator

from ..runtime.gating.case import DTYPE_NAMES, Case
from .cases import Conv


def cases() -> Iterator[Case]:
    for dtype, name in DTYPE_NAMES.items():
        # CUDA has another kernel for the second size.
        for head_dim in (128, 24):
            spec = Conv((1, 2, 37), head_dim=head_dim, dtype=dtype, out_dtype=dtype, bias=True)
            yield spec.named(f"first-use/{name}-head-dim-{head_dim}")
