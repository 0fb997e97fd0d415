"""What the fused norms and MLP gates must get right on a device before they are used there."""

from collections.abc import Iterator

from ..runtime.gating.case import DTYPE_NAMES, Case
from .cases import Norm


def cases() -> Iterator[Case]:
    for dtype, name in DTYPE_NAMES.items():
        specs = {
            "head": Norm((9, 128), dtype, weight_offset=0.0),
            "hidden": Norm((3, 1024), dtype, gates=False),
            "wide": Norm((3, 1024), dtype),
            "mlp": Norm((3, 1024), dtype, normalises=False),
            "odd": Norm((3, 33), dtype),
        }
        yield from (spec.named(f"first-use/{name}-{kind}") for kind, spec in specs.items())
