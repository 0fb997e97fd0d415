"""A workload at one size, and who times or counts it."""

from dataclasses import dataclass
from enum import Flag, auto
from functools import partial
from typing import Any

from .workload import Workload


class Use(Flag):
    #: `prefillkit bench --all`, the speed gate and the peers.
    TIMED = auto()
    #: One for each operator: `prefillkit bench` and the regression gate.
    HEADLINE = auto()
    #: So small that its time is the call's overhead.
    TINY = auto()
    #: Timed on a GPU beside the TIMED ones, which take it only microseconds.
    GPU = auto()
    #: Counted in an emulator.
    CUDA_TRAFFIC = auto()
    ASCEND_COUNTS = auto()


@dataclass(frozen=True)
class Shape:
    use: Use
    kind: type[Workload]
    build: "partial[Workload]"


def shape(use: Use, kind: type[Workload], *sizes: Any, **options: Any) -> Shape:
    return Shape(use, kind, partial(kind, *sizes, **options))


HEADLINE, TIMED, TINY, GPU = Use.HEADLINE | Use.TIMED, Use.TIMED, Use.TINY, Use.GPU
CUDA, ASCEND = Use.CUDA_TRAFFIC, Use.ASCEND_COUNTS
