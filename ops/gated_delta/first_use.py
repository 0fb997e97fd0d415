"""What the delta rule and its update must get right on a device before they are used there."""

from collections.abc import Iterator
from dataclasses import replace

from ..runtime.gating.case import DTYPE_NAMES, Case
from .cases import RAW_GATES, Delta


def cases() -> Iterator[Case]:
    for dtype, name in DTYPE_NAMES.items():
        prefill = Delta((70, 9), dtype=dtype, raw=RAW_GATES, l2norm=True, states="pool")
        decode = replace(prefill, lengths=(1, 2), states="update")
        specs = {
            "ragged": prefill,
            # Long enough for its one head to be shared among cores.
            "long": Delta((800,), heads=1, dtype=dtype),
            "k-first": decode,
            "v-first": replace(decode, v_first=True),
        }
        yield from (spec.named(f"first-use/{name}-{kind}") for kind, spec in specs.items())
