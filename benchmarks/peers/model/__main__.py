"""A whole prefill in each engine, in turns in one run: `ci/nox -s bench -- model`.

The model is one period of Qwen3.5 on random weights: three linear-attention layers and a full one.
Each engine stays alive in its own process. Its logits are checked against the first engine's, and
its speed is given over that engine's too. One that fails costs only its own rows, and the exit
status is then 1.
"""

import sys
from argparse import Namespace
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

from prefillkit.bench.command import cpu_model
from prefillkit.bench.flags import Parser, count_up_to

from . import checkpoint
from .engines import ENGINES, Setting
from .race import FOLDER, Race, start

DEFAULT_ENGINES = ["vllm", "vllm-w8a8", "llama.cpp", "llama.cpp-q8_0", "patch", "patch-int8"]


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
    add("--folder", type=Path, default=FOLDER, help="keeps checkpoints and logs")
    return parser.parse_args()


def print_table(race: Race, options: Namespace) -> None:
    title = f"Four layers at the {options.widths}'s widths\n{cpu_model()}"
    title += f"{', held to AVX2' * options.avx2}, {options.threads} threads"
    table = Table("work", "engine", "ms", "speed", "its range", "logits differ by", title=title)
    for work, engine, seconds, speedups, error in race.results:
        speed = f"{median(speedups):.2f}x", f"{min(speedups):.2f} to {max(speedups):.2f}"
        table.add_row(
            work, engine, f"{seconds * 1e3:,.1f}", *speed, f"{error:.1%}" if error else ""
        )
    Console(width=110).print(table)


def main() -> None:
    options = parse()
    folder = checkpoint.bf16(options.folder.resolve(), options.widths, options.vocabulary)
    longest = max([64, *options.tokens])
    setting = Setting(folder, options.vocabulary, longest, options.threads, options.avx2)
    with start(options.engines, setting, options.rounds, options.python) as race:
        try:
            for tokens in options.tokens:
                race.first_token(tokens)
            for batch in options.decode:
                race.decode(batch)
        finally:
            print_table(race, options)
    race.raise_failures()


if __name__ == "__main__":
    main()
