"""What the quantiser must get right on a device before it is used there."""

from collections.abc import Iterator

from ..runtime.gating.case import FP32, Case
from .cases import Quant


def cases() -> Iterator[Case]:
    yield Quant().named("first-use/bf16")
    yield Quant((3, 0, 141), 33, pow_2_scales=True, pad=True).named("first-use/odd")
    yield Quant((128,), 168, scales=FP32).named("first-use/fp8")
