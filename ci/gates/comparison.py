"""Deciding, from times taken in turns, whether a wheel is slower than another."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

#: A wheel passes once it is shown to take less than this share of the other's time.
LIMIT = 1.10
#: A tiny call is all Python, where one more check of an argument can cost a tenth.
CALL_LIMIT = 1.50
#: The chance that the true ratio is beyond one end of the interval. It is small because the
#: interval is looked at after each batch.
_TAIL = 0.001
_BATCH, _MOST_BATCHES = 14, 3


@dataclass(frozen=True)
class Interval:
    ratio: float
    low: float
    high: float
    rounds: int

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Interval":
        """The median, with the sign test's interval, which assumes nothing about the noise."""
        ordered, n = sorted(ratios), len(ratios)
        chances = accumulate(math.comb(n, k) / 2**n for k in range(n))
        outside = sum(chance <= _TAIL for chance in chances) - 1
        if outside < 0:
            raise ValueError(f"{n} rounds are too few for an interval")
        return cls(statistics.median(ordered), ordered[outside], ordered[-1 - outside], n)


class Comparison:
    """One workload, over sittings. Each has fresh processes, because one can be unlucky."""

    def __init__(self, limit: float = LIMIT) -> None:
        self.limit = limit
        # Half as much again as the limit allows must fail, and this is halfway there. On a machine
        # too busy to show anything, the median decides.
        self._midpoint = 1 + 0.75 * (limit - 1)
        self._ratios: list[float] = []

    def sit(self, take_round: Callable[[], float]) -> None:
        """Take rounds until the interval decides. A round gives our time over the other's."""
        for _ in range(_MOST_BATCHES):
            self._ratios += [take_round() for _ in range(_BATCH)]
            if self.cleared or self.interval.low > self._midpoint:
                break

    @property
    def interval(self) -> Interval:
        return Interval.of(self._ratios)

    @property
    def cleared(self) -> bool:
        return bool(self._ratios) and self.interval.high < self.limit

    @property
    def passed(self) -> bool:
        return self.cleared or self.interval.ratio < self._midpoint
