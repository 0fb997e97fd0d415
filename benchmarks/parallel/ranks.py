"""Starts CPU ranks for context_parallel.py, and reads their time, traffic and memory."""

import ctypes
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_Result = TypeVar("_Result")
_M_MMAP_THRESHOLD = -3


def on_ranks(size: int, function: Callable[..., _Result], *args: object) -> list[_Result]:
    """Each rank's result. A rank is a process with one thread."""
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


def seconds(work: Callable[[], object]) -> list[float]:
    """Every rank's time. They start together."""
    dist.barrier()
    start = time.perf_counter()
    work()
    times = torch.zeros(dist.get_world_size(), dtype=torch.float64)
    times[dist.get_rank()] = time.perf_counter() - start
    dist.all_reduce(times)
    return times.tolist()


def verdict(text: str, met: bool) -> bool:
    print(f"{text}: {'met' if met else 'MISSED'}")
    return met


def bytes_written() -> int:
    """The kernel's count for this process. That is all that gloo sends, headers included."""
    return _proc_field("io", "wchar")


def peak_memory(work: Callable[[], object], *, only_live: bool = True) -> int:
    """How far the process's resident memory rises, in bytes."""
    libc = ctypes.CDLL(None)
    if only_live:
        # Freed tensors then go straight back to the kernel, which slows the work.
        libc.mallopt(_M_MMAP_THRESHOLD, 64 * 1024)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _proc_field("status", "VmRSS")
    work()
    return 1024 * (_proc_field("status", "VmHWM") - before)


def _proc_field(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[0])
