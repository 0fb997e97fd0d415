"""Stock transformers beside `prefillkit.patch`, on two layers at V4-Flash's widths.

The weights are random. Stock gets the prompt in chunks of each size, and the patched model whole.
"""

import argparse
import time
from typing import Any

import torch
from context_parallel import prefill, prompt
from parallel.models import deepseek_flash
from qwen_patch import peak_mib, share_weights
from rich.console import Console
from rich.table import Table

import prefillkit
from prefillkit.bench.command import cpu_model


def run(model: Any, ids: torch.Tensor, chunk_size: int) -> tuple[float, float]:
    """Seconds, and MiB at the peak. Beside operations this large, counting takes no time."""
    seconds = []

    def timed() -> None:
        start = time.perf_counter()
        prefill(model, ids, chunk_size)
        seconds.append(time.perf_counter() - start)

    peak = peak_mib(timed)
    return seconds[0], peak


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--expert-width", type=int, default=2048)
    parser.add_argument("--chunk-sizes", type=int, nargs="+", default=[64, 128, 256, 512])
    options = parser.parse_args()
    stock, ids = deepseek_flash(options.expert_width), prompt(options.tokens)
    patched = prefillkit.patch(share_weights(stock))
    for model in (stock, patched):
        prefill(model, ids[:, :16], 16)
    title = f"{options.tokens} tokens, float32, {cpu_model()}, {torch.get_num_threads()} threads"
    table = Table("stock's chunks", "stock (s)", "patched (s)", "speed-up", "peak MiB", title=title)
    for size in options.chunk_sizes:
        theirs, their_peak = run(stock, ids, size)
        ours, our_peak = run(patched, ids, options.tokens)
        cells = f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}x"
        table.add_row(str(size), *cells, f"{their_peak:.0f}, {our_peak:.0f}")
    Console().print(table)


if __name__ == "__main__":
    main()
