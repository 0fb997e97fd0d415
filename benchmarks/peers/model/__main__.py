"""A whole prefill in each engine, in turns in one run: `ci/nox -s bench -- model`.

The model is one period of Qwen3.5 on random weights: three linear-attention layers and a full one.
Each engine stays alive in its own process. Its logits are checked against the first engine's, and
its speed is given over that engine's too. One that fails costs only its own rows, and the exit
status is then 1.
"""

import random
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from prefillkit.bench.command import cpu_model
from prefillkit.bench.flags import Parser, count_up_to

from . import checkpoint
from .engines import ENGINES, INT8, Setting
from .process import Failed, Remote

DEFAULT_ENGINES = ["vllm", "vllm-w8a8", "llama.cpp", "llama.cpp-q8_0", "patch", "patch-int8"]
#: Of the logits, relative. Engines differ by half of these. Without its attention, or half of the
#: prompt, the model differs by 0.13 or more, and without a delta rule or an MLP by 0.4.
TOLERANCE, INT8_TOLERANCE = 0.06, 0.2
#: For the last engine's threads to stop spinning.
_PAUSE_SECONDS = 0.03


class Race:
    def __init__(self, engines: dict[str, Remote], rounds: int) -> None:
        self.engines, self.rounds = engines, rounds
        self.failures: dict[str, str] = {}
        self.table = Table("work", "engine", "ms", "speed", "its range", "logits differ by")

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

    def first_token(self, prompt: list[int]) -> None:
        # This round also warms the engines up.
        scores = {n: torch.tensor(s) for n, (_, s) in self.turn("prefill", prompt, True).items()}
        first, errors = next(iter(scores), ""), {}
        for name, theirs in scores.items():
            errors[name] = float((theirs - scores[first]).std() / scores[first].std())
            if not errors[name] < (INT8_TOLERANCE if {first, name} & INT8 else TOLERANCE):
                self.failures[name] = f"its logits differ by {errors[name]:.0%}"
        work = f"first token of {len(prompt):,}"
        self._time(work, ("prefill", prompt, False), lambda seconds, _: seconds, errors)

    def decode(self, batch: int) -> None:
        self.turn("decode", batch)
        self._time(f"decode at batch {batch}", ("decode", batch), lambda _, step: step, {})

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
            self.table.add_row(
                work,
                name,
                f"{statistics.median(times) * 1e3:,.1f}",
                f"{statistics.median(ratios):.2f}x",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
                f"{errors[name]:.1%}" if errors else "",
            )
        self.table.add_section()


def parse() -> Namespace:
    parser = Parser(description=__doc__)
    add, length = parser.add_argument, count_up_to(checkpoint.MOST_TOKENS - 1)
    add("--engines", nargs="+", choices=ENGINES, default=DEFAULT_ENGINES)
    add("--widths", choices=checkpoint.WIDTHS, default="0.8B")
    add("--tokens", nargs="*", type=length, default=[2048, 16384], help="the prompts' lengths")
    add("--decode", nargs="+", type=count_up_to(16), default=[], metavar="BATCH")
    add("--vocabulary", type=count_up_to(1 << 20), default=4096)
    add("--rounds", type=count_up_to(1000), default=3)
    add("--threads", type=count_up_to(1024), default=2)
    add("--avx2", action="store_true", help="hold every engine to AVX2")
    add("--python", default=sys.executable, help="another environment's, for transformers")
    add("--folder", type=Path, default=Path("build/peers"), help="keeps checkpoints and logs")
    return parser.parse_args()


def main() -> None:
    options = parse()
    folder = checkpoint.bf16(options.folder.absolute(), options.widths, options.vocabulary)
    longest = max([64, *options.tokens])
    setting = Setting(folder, options.vocabulary, longest, options.threads, options.avx2)
    race = Race({}, options.rounds)
    race.table.title = f"Four layers at the {options.widths}'s widths\n{cpu_model()}"
    race.table.title += f"{', held to AVX2' * options.avx2}, {options.threads} threads"
    with ExitStack() as stack:
        for name in dict.fromkeys(options.engines):
            python = sys.executable if name.startswith(("vllm", "llama.cpp")) else options.python
            race.engines[name] = Remote(name, setting, python)
            stack.callback(race.engines[name].close)
        # Also when the run is interrupted.
        stack.callback(Console(width=110).print, race.table)
        race.turn("prefill", [*range(8)], False)
        print("The engines have started", flush=True)
        for tokens in options.tokens:
            race.first_token(random.Random(tokens).choices(range(options.vocabulary), k=tokens))
        for batch in options.decode:
            race.decode(batch)
    if race.failures:
        raise SystemExit("\n".join(f"{n} FAILED: {why}" for n, why in race.failures.items()))


if __name__ == "__main__":
    main()
