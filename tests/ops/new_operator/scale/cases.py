"""Accuracy cases for scale."""

from functools import partial

import torch

from ..runtime.gating.case import DTYPE_NAMES, Case, Trial
from ..runtime.gating.summed import SUM, error
from . import scale


def _build(dtype: torch.dtype) -> Trial:
    x = torch.randn(70001).to(dtype)
    exact = 3 * x.double()
    return lambda device: error("out", scale(x.to(device), 3.0), exact, SUM * exact.abs(), dtype)


def cases() -> list[Case]:
    return [Case(f"scale/{n}", "scale", 70001, partial(_build, t)) for t, n in DTYPE_NAMES.items()]
