"""Time and memory against the length of a prompt: stock, patched, and split over two ranks.

The model is a narrow DeepSeek-V4 with random weights, in fp32. Each has two cores: one process with
two threads, or two ranks with one. Prompts go in chunks, which stock needs.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from context_parallel import MIB, prefill, prompt, split_over_all
from matplotlib.figure import Figure
from parallel import models
from parallel.ranks import on_ranks, peak_memory, seconds

import prefillkit
from prefillkit.bench.command import cpu_model

#: What each does to the model, its ranks, and its tokens in a chunk.
KINDS: dict[str, tuple[Callable[[Any], Any], int, int]] = {
    "stock": (lambda model: model, 1, 256),
    "patched": (prefillkit.patch, 1, 2048),
    "two ranks": (split_over_all, 2, 4096),
}
#: With a narrow indexer, its scoring, which must grow with the prefix, hides nothing else.
MODELS = {"small": models.deepseek_small, "narrow-indexer": models.deepseek_narrow_indexer}

Point = tuple[int, float, float]


def measure(model_name: str, kind: str, tokens: int) -> tuple[float, float]:
    """Seconds, and the rise of resident memory in MiB."""
    change, ranks, chunk = KINDS[kind]
    torch.set_num_threads(2 // ranks)
    model = change(MODELS[model_name]())
    prefill(model, prompt(300), chunk)
    work = partial(prefill, model, prompt(tokens), chunk)
    times: list[float] = []
    peak = peak_memory(lambda: times.extend(seconds(work)), only_live=False)
    return max(times), peak / MIB


def plot(path: Path, curves: dict[str, list[Point]]) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    labels = "seconds", "peak MiB of a process, above its weights"
    for column, (axes, label) in enumerate(zip(figure.subplots(1, 2), labels, strict=True), 1):
        for kind, points in curves.items():
            axes.loglog([p[0] for p in points], [p[column] for p in points], "o-", label=kind)
        lengths = sorted({point[0] for points in curves.values() for point in points})
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.set(xlabel="tokens", ylabel=label)
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    axes.legend()
    figure.suptitle(f"A narrow DeepSeek-V4 with random weights, on two cores of {cpu_model()}")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="small")
    parser.add_argument("--kinds", choices=KINDS, nargs="+", default=list(KINDS))
    parser.add_argument(
        "--lengths", type=int, nargs="+", default=[2048, 8192, 16384, 32768, 131072]
    )
    parser.add_argument("--stock-limit", type=int, default=32768, help="stock's longest prompt")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    curves: dict[str, list[Point]] = {kind: [] for kind in options.kinds}
    for tokens in options.lengths:
        for kind in curves:
            if kind != "stock" or tokens <= options.stock_limit:
                by_rank = on_ranks(KINDS[kind][1], measure, options.model, kind, tokens)
                taken, peak = map(max, zip(*by_rank, strict=True))
                print(f"{kind:10}{tokens:7} tokens {taken:7.2f} s {peak:6.0f} MiB", flush=True)
                curves[kind].append((tokens, taken, peak))
    if options.plot:
        plot(options.plot, curves)


if __name__ == "__main__":
    main()
