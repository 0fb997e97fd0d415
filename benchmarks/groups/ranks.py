"""Context parallelism on two ranks of one thread, beside one patched process."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import prefillkit
from prefillkit.bench.timing import Timings, take_turns
from prefillkit.distributed import init_mesh, parallelize

from ..figures import Row
from ..models import deepseek, forward, prompt, qwen, train, with_lora
from ..processes import on_ranks
from .rows import CPU, beside

_ONE, _TWO = "One thread", "Two threads"


def split_over_all(model: Any, **options: Any) -> Any:
    return parallelize(model, init_mesh(cp_size=dist.get_world_size()), **options)


def _race(build: Callable[[], Any], trains: bool, tokens: int, rounds: int) -> Timings:
    """A turn ends with its slower rank. In a baseline's, the second rank idles."""
    cores = sorted(os.sched_getaffinity(0))
    # Otherwise the scheduler tends to wake a rank on the core of the one that it has waited for.
    own_core = [cores[dist.get_rank() % len(cores)]]
    os.sched_setaffinity(0, own_core)
    alone, split = (
        prefillkit.patch(build()),
        split_over_all(prefillkit.patch(build()), train=trains),
    )
    step = train if trains else forward
    if trains:
        alone, split = with_lora(alone), with_lora(split)

    def turn(threads: int | None, ids: Tensor) -> None:
        if threads is None:
            step(split, ids)
        elif dist.get_rank() == 0:
            os.sched_setaffinity(0, cores)
            torch.set_num_threads(threads)
            step(alone, ids)
            torch.set_num_threads(1)
            os.sched_setaffinity(0, own_core)
        dist.barrier()

    kinds = {"ours": None, _ONE: 1} | ({} if trains else {_TWO: 2})
    for threads in kinds.values():
        turn(threads, prompt(512))
    return take_turns({n: partial(turn, t, prompt(tokens)) for n, t in kinds.items()}, rounds, CPU)


def rows(rounds: int) -> Iterator[Row]:
    timings = on_ranks(2, _race, qwen, False, 16384, rounds)[0]
    yield beside("Prefill, 16,384 tokens", _ONE, timings)
    yield beside("The same", _TWO, timings)
    yield beside("LoRA, 4,096 tokens", _ONE, on_ranks(2, _race, qwen, True, 4096, rounds)[0])
    timings = on_ranks(2, _race, deepseek, False, 8192, rounds)[0]
    yield beside("Narrow DeepSeek-V4, 8,192 tokens", _ONE, timings)
