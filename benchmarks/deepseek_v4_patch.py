"""Stock transformers beside `prefillkit.patch` on a random DeepSeek-V4, at two lengths of prompt.

Its two layers have ratio 4. The indexer is narrow, so that its scoring, which must grow with the
prefix, does not hide the growth of the rest. Prompts go in chunks, which stock needs.
"""

import argparse
from functools import partial
from typing import Any

import torch
from context_parallel_models import VOCABULARY, deepseek_narrow_indexer
from qwen_patch import CPU, share_weights
from rich.console import Console
from rich.table import Table
from transformers import DynamicCache

import prefillkit
from prefillkit.bench.command import cpu_model
from prefillkit.bench.timing import time_in_turns, warm_heap


def prefill(model: Any, prompt: torch.Tensor, chunk_size: int) -> None:
    cache = DynamicCache(config=model.config)
    for chunk in prompt.split_with_sizes([chunk_size] * (prompt.shape[1] // chunk_size), dim=1):
        model(chunk, cache=cache, logits_to_keep=1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunks", type=int, default=4, help="in the shorter prompt")
    parser.add_argument("--chunk-size", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    warm_heap()
    stock = deepseek_narrow_indexer()
    models = {"stock": stock, "patched": prefillkit.patch(share_weights(stock))}
    title = f"float32, {cpu_model()}, {torch.get_num_threads()} threads"
    table = Table("", *models, "over stock", title=title)
    seconds, short = [], options.chunks * options.chunk_size
    for length in (short, 10 * short):
        prompt = torch.randint(VOCABULARY, (1, length))
        calls = {n: partial(prefill, m, prompt, options.chunk_size) for n, m in models.items()}
        timings = time_in_turns(dict(calls), options.rounds, CPU)
        seconds.append([timings.median(name) for name in models])
        ratio = f"{timings.ratio('stock', to='patched'):.2f}x"
        table.add_row(f"{length} tokens (s)", *(f"{each:.2f}" for each in seconds[-1]), ratio)
    table.add_row("ten times the tokens", *(f"{b / a:.1f}x" for a, b in zip(*seconds, strict=True)))
    Console().print(table)


if __name__ == "__main__":
    main()
