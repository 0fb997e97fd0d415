"""Timing engines in turns. The first is the baseline, for speed and for the logits."""

import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from .engines import INT8, Setting
from .process import Failed, Remote

#: It keeps checkpoints, compiled graphs and logs.
FOLDER = Path("build/peers")
#: Of the logits, relative. Engines differ by half of these. Without its attention, or half of the
#: prompt, the model differs by 0.13 or more, and without a delta rule or an MLP by 0.4.
TOLERANCE, INT8_TOLERANCE = 0.06, 0.2
#: For the last engine's threads to stop spinning.
_PAUSE_SECONDS = 0.03


class Result(NamedTuple):
    work: str
    engine: str
    seconds: float
    #: In each round.
    speedups: list[float]
    logit_error: float | None


class Race:
    def __init__(self, setting: Setting, rounds: int) -> None:
        self.setting, self.rounds = setting, rounds
        self.engines: dict[str, Remote] = {}
        self.failures: dict[str, str] = {}
        self.results: list[Result] = []

    def turn(self, *call: Any, reverse: bool = False) -> dict[str, tuple[float, Any]]:
        results = {}
        for name in reversed(self.engines) if reverse else self.engines:
            if name not in self.failures:
                time.sleep(_PAUSE_SECONDS)
                try:
                    results[name] = self.engines[name].call(*call)
                except Failed as error:
                    self.failures[name] = str(error)
        return results

    def first_token(self, tokens: int) -> None:
        prompt = random.Random(tokens).choices(range(self.setting.vocabulary), k=tokens)
        # This round also warms the engines up.
        scores = {n: torch.tensor(s) for n, (_, s) in self.turn("prefill", prompt, True).items()}
        first, errors = next(iter(scores), ""), {}
        for name, theirs in scores.items():
            errors[name] = float((theirs - scores[first]).std() / scores[first].std())
            if not errors[name] < (INT8_TOLERANCE if {first, name} & INT8 else TOLERANCE):
                self.failures[name] = f"its logits differ by {errors[name]:.0%}"
        work = f"{tokens:,} tokens"
        self._time(work, ("prefill", prompt, False), lambda seconds, _: seconds, errors)

    def decode(self, batch: int) -> None:
        self.turn("decode", batch)
        self._time(f"Decode, batch {batch}", ("decode", batch), lambda _, step: step, {})

    def _time(
        self,
        work: str,
        call: tuple[Any, ...],
        seconds_of: Callable[[float, Any], float | None],
        errors: dict[str, float],
    ) -> None:
        samples: dict[str, list[float]] = {name: [] for name in self.engines}
        for number in range(self.rounds):
            for name, result in self.turn(*call, reverse=bool(number % 2)).items():
                if (seconds := seconds_of(*result)) is not None:
                    samples[name].append(seconds)
                    print(f"{work}, {name}: {seconds * 1e3:.1f} ms", flush=True)
        whole = {name: each for name, each in samples.items() if len(each) == self.rounds}
        for name, times in whole.items():
            ratios = [a / b for a, b in zip(next(iter(whole.values())), times, strict=True)]
            self.results.append(Result(work, name, median(times), ratios, errors.get(name)))

    def raise_failures(self) -> None:
        if self.failures:
            raise Failed("\n".join(f"{name} FAILED: {why}" for name, why in self.failures.items()))


@contextmanager
def start(
    engines: Sequence[str], setting: Setting, rounds: int, python: str = sys.executable
) -> Iterator[Race]:
    """`python` runs the engines that are built on transformers."""
    race = Race(setting, rounds)
    with ExitStack() as stack:
        for name in dict.fromkeys(engines):
            is_peer = name.startswith(("vllm", "llama.cpp"))
            race.engines[name] = Remote(name, setting, sys.executable if is_peer else python)
            stack.callback(race.engines[name].close)
        race.turn("prefill", [*range(8)], False)
        print("The engines have started", flush=True)
        yield race
