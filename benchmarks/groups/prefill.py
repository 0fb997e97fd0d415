"""`prefillkit bench --model`, on the configs of Qwen3.5's sizes."""

from collections.abc import Iterator
from functools import partial

from prefillkit.bench.model.command import bench_model

from ..figures import CONFIGS, Figure, Row


def _rows(size: str, lengths: list[int], rounds: int) -> Iterator[Row]:
    results = bench_model(str(CONFIGS / f"{size}.json"), tokens=lengths, rounds=rounds)
    for tokens in lengths:
        stock, patched, int8 = (result for result in results if result.tokens == tokens)
        yield {
            "Widths and prompt": f"{size}, {tokens:,} tokens",
            "Stock": Figure(stock.seconds, "s"),
            "`patch`": Figure(patched.speedup, "x"),
            "With int8": Figure(int8.speedup, "x"),
        }


small = partial(_rows, "0.8B", [32, 2048, 8192])
large = partial(_rows, "27B", [2048])
experts = partial(_rows, "35B-A3B", [2048])
