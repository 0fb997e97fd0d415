"""Tasks that time the Triton kernels at V4-Flash's sizes, and replay them from a graph."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from prefillkit.ops.hyper_connection.workloads import Collapse, Expand
from prefillkit.ops.index_topk.workloads import Indexer
from prefillkit.ops.linear.workloads import DecodeLinear, Experts, Linear
from prefillkit.ops.runtime.gating.workload import Workload

from . import graphs
from .peers import AGREEMENT
from .tasks import LONG_SECONDS, Row, Task
from .timings import timed

_LEAST_OVERLAP = 0.99
SHAPES: dict[str, tuple[Any, ...]] = {
    "fp4-1": (DecodeLinear, "fp4", 1, 4096, 2048),
    "fp8-1": (DecodeLinear, "fp8", 1, 8192, 4096),
    "fp8-8192": (Linear, "fp8", 8192, 8192, 4096),
    "experts-1": (Experts, "fp4", 1, 4096, 2048, 32),
    # Each expert gets the tokens that one of 256 would in a prompt of 8,192.
    "experts-768": (Experts, "fp4", 768, 4096, 2048, 32),
    "topk-1": (Indexer, 1, 64, 8192, 512),
    "topk-8192": (Indexer, 8192, 64, 2048, 512),
    "collapse-1": (Collapse, 1, 4096),
    "collapse-8192": (Collapse, 8192, 4096),
    "expand-1": (Expand, 1, 4096),
    "expand-8192": (Expand, 8192, 4096),
}


def _results(call: Callable[[], Any]) -> list[Tensor]:
    results = call()
    return [results] if isinstance(results, Tensor) else list(results)


def agrees(actual: Tensor, plain: Tensor) -> bool:
    if actual.is_floating_point():
        return bool((actual.float() - plain).norm() <= AGREEMENT * plain.float().norm())
    # Each query's chosen rows, which may differ among near ties.
    query = torch.arange(len(plain), device=plain.device)[:, None] << 32
    return bool(torch.isin(plain + query, actual + query).float().mean() >= _LEAST_OVERLAP)


def _checked_time(name: str, device: torch.device) -> Row:
    kind, *sizes = SHAPES[name]
    torch.manual_seed(0)
    work: Workload = kind(*sizes, device)
    # The tile follows the shape, so a small case may not run what is timed here.
    ours = _results(work.run)
    if not all(map(agrees, ours, _results(work.plain))):
        return {"status": "failed", "detail": "its result differs from plain torch's"}
    replayed = graphs.capture_graph(partial(_results, work.run))()
    if not all(map(torch.equal, replayed, ours)):
        return {"status": "failed", "detail": "a graph's replay gives another result"}
    return timed(name, work, {})


def triton_timings(device: torch.device) -> Iterator[Task]:
    for name, (kind, *_) in SHAPES.items():
        run = partial(_checked_time, name, device)
        yield Task(f"timings/{name}", kind.operator, run, LONG_SECONDS)
