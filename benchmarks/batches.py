"""Padded and packed batches, and DeepSeek-V4's training step, beside stock transformers.

The weights are random, in fp32. Stock cannot keep packed sequences apart, so it gets them as rows.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from parallel import models
from qwen_patch import CPU, share_weights
from rich.console import Console
from rich.table import Table

import prefillkit
from prefillkit.bench.command import cpu_model
from prefillkit.bench.timing import set_up_gate, time_in_turns

Batch = dict[str, torch.Tensor]
Step = Callable[[Any, Batch], object]


def rows(count: int, length: int) -> Batch:
    return {"input_ids": torch.randint(models.VOCABULARY, (count, length))}


def packed(count: int, length: int) -> Batch:
    return rows(1, count * length) | {"position_ids": torch.arange(length).repeat(count)[None]}


def padded(length: int, *paddings: int) -> Batch:
    mask = torch.arange(length) >= torch.tensor(paddings)[:, None]
    return rows(len(paddings), length) | {"attention_mask": mask}


@torch.no_grad()
def prefill(model: Any, batch: Batch) -> object:
    return model.eval()(**batch, use_cache=False, logits_to_keep=1)


def train(model: Any, batch: Batch) -> None:
    model.train().requires_grad_().zero_grad()
    model(**batch, labels=batch["input_ids"], use_cache=False).loss.backward()


def comparisons() -> Iterator[tuple[str, Any, Step, Batch, Batch]]:
    """A name, the stock model, the step, and the batch for stock and for the patched model."""
    for name, model in (("Qwen3.5", models.qwen()), ("DeepSeek-V4", models.deepseek_small())):
        for count in (10, 100):
            yield (
                f"{name}: {count} packed of 64",
                model,
                prefill,
                rows(count, 64),
                packed(count, 64),
            )
        for batch in (padded(2048, 0, 900), padded(48, *range(32))):
            shape = " x ".join(map(str, batch["input_ids"].shape))
            yield f"{name}: {shape}, padded", model, prefill, batch, batch
    for length in (128, 2048):
        batch = rows(1, length)
        yield f"DeepSeek-V4: training on {length}", model, train, batch, batch
    batch = rows(1, 512)
    yield "V4-Flash's widths: training on 512", models.deepseek_flash(256), train, batch, batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the names to time")
    options = parser.parse_args()
    set_up_gate()
    title = f"{cpu_model()}, {torch.get_num_threads()} threads"
    table = Table("batch", "stock (s)", "patched (s)", "speed-up", title=title)
    for name, stock, step, theirs, ours in comparisons():
        if options.only in name:
            patched = prefillkit.patch(share_weights(stock), strict=True)
            calls = {"stock": partial(step, stock, theirs), "ours": partial(step, patched, ours)}
            timings = time_in_turns(calls, options.rounds, CPU)
            seconds = (f"{timings.median(each):.2f}" for each in calls)
            table.add_row(name, *seconds, f"{timings.ratio('stock', 'ours'):.2f}x")
    Console().print(table)


if __name__ == "__main__":
    main()
