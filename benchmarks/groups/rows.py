"""Timing calls in turns, as a row of a table."""

from collections.abc import Mapping

import torch

from prefillkit.bench.timing import Call, Timings, take_turns

from ..figures import Figure, Row

CPU = torch.device("cpu")
#: A decode step is short, so it takes this many turns for each round.
DECODE_TURNS = 15


def warm_turns(calls: Mapping[str, Call], rounds: int) -> Timings:
    for call in calls.values():
        call()
    return take_turns(calls, rounds, CPU)


def over_first(work: str, calls: Mapping[str, Call], rounds: int) -> Row:
    """The first call's time, and each other's speed-up over it."""
    timings, (first, *others) = warm_turns(calls, rounds), calls
    gains = {name: Figure(timings.ratio(first, to=name), "x") for name in others}
    return {"Work": work, first: Figure(timings.median(first), "s"), **gains}


def beside(work: str, baseline: str, timings: Timings) -> Row:
    """For rows whose baselines differ. Our call is named "ours"."""
    time, gain = timings.median("ours"), timings.ratio(baseline, to="ours")
    return {
        "Work": work,
        "Time": Figure(time, "s"),
        "Beside": baseline,
        "Speed-up": Figure(gain, "x"),
    }
