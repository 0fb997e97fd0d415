"""`ops.causal_attention` beside torch's attention and torch's matmul, at Qwen3.5-0.8B's heads."""

import argparse

import torch
from rich.console import Console
from rich.table import Table

from prefillkit.bench.command import cpu_model
from prefillkit.bench.timing import time_in_turns, warm_heap
from prefillkit.ops.causal_attention.workloads import Attention, AttentionBackward

CPU, HEADS = torch.device("cpu"), (8, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    warm_heap()
    tokens = options.tokens
    workloads = {
        "prefill": Attention(tokens, tokens, HEADS, CPU),
        "prefill with int8": Attention(tokens, tokens, HEADS, CPU, int8=True),
        "backward pass": AttentionBackward(tokens, HEADS, CPU),
        "decode step": Attention(1, tokens, HEADS, CPU),
    }
    title = f"{tokens:,} tokens in bf16, {cpu_model()}, {torch.get_num_threads()} threads"
    table = Table("", "ms", "over torch's", "share of its limit", title=title)
    for name, workload in workloads.items():
        limit = workload.limit()
        calls = {"ours": workload.run, "torch": workload.plain, "limit": limit.call}
        timings = time_in_turns(calls, options.rounds, CPU)
        table.add_row(
            name,
            f"{timings.median('ours') * 1e3:.2f}",
            f"{timings.ratio('torch', to='ours'):.1f}x",
            f"{timings.ratio('limit', to='ours') * limit.factor:.0%} of a {limit.name}",
        )
    Console().print(table)


if __name__ == "__main__":
    main()
