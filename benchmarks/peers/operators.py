"""Each operator's peers, and timing it beside them."""

import faulthandler
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any

import torch

from prefillkit.bench.shapes import SHAPES, Use, build, names_for
from prefillkit.bench.timing import Timings, time_in_turns, warm_heap
from prefillkit.ops.conv1d_qkv.workloads import Convolution
from prefillkit.ops.gated_delta.workloads import DeltaRule, DeltaUpdate
from prefillkit.ops.gated_norm.workloads import Norm
from prefillkit.ops.index_topk.workloads import Indexer
from prefillkit.ops.runtime.gating.workload import Workload
from prefillkit.ops.sparse_attention.workloads import SparseAttention
from prefillkit.ops.transpose_quant.workloads import Quantisation

from ..figures import THREADS
from . import compiled, llama_cpp, vllm, vllm_deepseek
from .peer import Peer

CPU = torch.device("cpu")
PEERS: dict[type[Workload], dict[str, Callable[[Any], Peer]]] = {
    DeltaRule: {"vLLM": vllm.delta_rule, "llama.cpp": llama_cpp.delta_rule},
    DeltaUpdate: {"vLLM": vllm.delta_update, "llama.cpp": llama_cpp.delta_rule},
    Convolution: {
        "vLLM + compiled norm": vllm.convolution,
        "torch.compile": compiled.convolution,
        "torch.compile, in two steps": compiled.convolution_then_norm,
    },
    Quantisation: {"torch.compile, transposing first": compiled.quantisation},
    Norm: {"torch.compile": compiled.norm},
    SparseAttention: {"vLLM": vllm_deepseek.sparse_attention},
    Indexer: {"vLLM": vllm_deepseek.index_topk, "llama.cpp": llama_cpp.index_topk},
}

#: By workload and peer: the times, or why there are none.
Outcomes = dict[tuple[str, str], Timings | Exception]


def set_up_worker() -> None:
    faulthandler.enable()
    warm_heap()
    torch.set_num_threads(THREADS)


def measure(name: str, peer_name: str, rounds: int) -> Timings:
    torch.compiler.reset()
    work = build(name, CPU)
    if isinstance(work, DeltaRule):
        # On empty states, the check would pass a peer that misreads them.
        work.states.normal_()
    peer = PEERS[type(work)][peer_name](work)
    peer.check(peer.call(), work.run())
    return time_in_turns({"ours": work.run, "peer": peer.call}, rounds, CPU)


def measure_all(
    names: list[str], rounds: int
) -> Iterator[tuple[tuple[str, str], Timings | Exception]]:
    """In a second process, because a peer's native code can kill the one that it runs in."""
    start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), set_up_worker)
    worker = start()
    for name in names:
        print(f"Timing {name}", flush=True)
        for peer in PEERS[SHAPES[name].kind]:
            outcome: Timings | Exception
            try:
                outcome = worker.submit(measure, name, peer, rounds).result()
            except BrokenProcessPool:
                outcome, worker = RuntimeError("its process died"), start()
            except Exception as error:
                outcome = error
            yield (name, peer), outcome
    worker.shutdown()


def with_peers(use: Use) -> list[str]:
    return [name for name in names_for(use) if SHAPES[name].kind in PEERS]
