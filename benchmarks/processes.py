"""Starts CPU ranks, and reads their traffic and memory."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from prefillkit.bench.model.memory import read_field

_Result = TypeVar("_Result")


def on_ranks(size: int, function: Callable[..., _Result], *args: object) -> list[_Result]:
    """Each rank's result.

    A rank is a fork with one thread, so the caller must not have run torch.
    """
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, context) as pool:
        calls = [pool.submit(_rank, folder, rank, size, function, args) for rank in range(size)]
        return [call.result() for call in calls]


def _rank(folder: str, rank: int, size: int, function: Callable[..., Any], args: Any) -> Any:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=size)
    try:
        return function(*args)
    finally:
        dist.destroy_process_group()


def bytes_written() -> int:
    """The kernel's count for this process. That is all that gloo sends, headers included."""
    return read_field("/proc/self/io", "wchar")


def resident_rise(work: Callable[[], object]) -> int:
    """How far the process's resident memory rises, mapped files included."""
    Path("/proc/self/clear_refs").write_text("5")
    before = read_field("/proc/self/status", "VmRSS")
    work()
    return read_field("/proc/self/status", "VmHWM") - before
