"""The Ascend speed gate that needs no NPU: launches, memory traffic and balance across cores.

The figures are counted while the kernels run on the instruction models. They are not timings.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from ci.emulators.ascend import EmulatedNpu
from prefillkit import ops
from prefillkit.ops.runtime.selection import route_cpu_tensors

from .cases.case import BF16, QWEN_HEADS, bounds
from .report import write_report

#: An Ascend910B2 has this many AI cores.
BLOCKS = 24
_HEAD = 128
_CHUNK = 64
_TAPS = 4
#: q, k, v, g and beta.
_Tokens = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Limits:
    #: Bytes of the call's tensors that move, over the minimum.
    traffic: float
    #: The busiest core's work, over the mean.
    imbalance: float
    #: Bytes between cube and vector cores, over the minimum.
    exchange: float = 0.0


CONV_LIMITS = Limits(traffic=1.15, imbalance=1.15)
# Each of a key head's value heads reads q and k, once on the cube and once on the vector cores.
CHUNK_LIMITS = Limits(traffic=2.5, imbalance=1.25, exchange=11.0)
UPDATE_LIMITS = Limits(traffic=1.05, imbalance=1.05)


@dataclass(frozen=True)
class Workload:
    name: str
    call: Callable[[], object]
    #: Every input read once, and every output written once.
    minimum_bytes: int
    #: The same for each kernel of the chain that this one replaces.
    chain: Sequence[int]
    limits: Limits


@dataclass(frozen=True)
class Count:
    workload: str
    launches: int
    chain_launches: int
    traffic: float
    chain_traffic: float
    exchange: float
    imbalance: float
    failures: list[str]


def _heads(model: str, tp: int) -> tuple[int, int]:
    key_heads, value_heads = QWEN_HEADS[model]
    return key_heads // tp, value_heads // tp


def _random(*shape: int) -> Tensor:
    return torch.randn(shape).to(BF16)


def convolution(model: str, tp: int, lengths: Sequence[int]) -> Workload:
    qk_dim, v_dim = (heads * _HEAD for heads in _heads(model, tp))
    channels, tokens = 2 * qk_dim + v_dim, sum(lengths)
    x, weight = _random(tokens, channels), _random(channels, _TAPS)
    cache = _random(len(lengths), _TAPS - 1, channels).mT
    call = partial(
        ops.causal_conv1d_qkv,
        x,
        weight,
        q_dim=qk_dim,
        k_dim=qk_dim,
        v_dim=v_dim,
        cu_seqlens=bounds(lengths),
        conv_states=cache,
        has_initial_state=True,
    )
    minimum = 2 * x.nbytes + weight.nbytes + 2 * cache.nbytes
    q_bytes, v_bytes = (tokens * dim * x.element_size() for dim in (qk_dim, v_dim))
    # Convolution with SiLU, a norm each for Q and K, and a copy that makes V contiguous.
    chain = (minimum, 2 * q_bytes, 2 * q_bytes, 2 * v_bytes)
    name = f"conv {model} TP{tp}, {tokens} tokens in {len(lengths)}"
    return Workload(name, call, minimum, chain, CONV_LIMITS)


def _delta_inputs(model: str, tp: int, lengths: Sequence[int]) -> tuple[_Tokens, Tensor]:
    """The tokens, and a state for each sequence."""
    (key_heads, heads), tokens = _heads(model, tp), sum(lengths)
    q, k = torch.nn.functional.normalize(_random(2, 1, tokens, key_heads, _HEAD), dim=-1)
    gates = torch.rand(1, tokens, heads)
    inputs = q, k, _random(1, tokens, heads, _HEAD), -gates, gates.to(BF16)
    return inputs, torch.zeros(len(lengths), heads, _HEAD, _HEAD)


def chunked_delta(model: str, tp: int, lengths: Sequence[int]) -> Workload:
    inputs, pool = _delta_inputs(model, tp, lengths)
    call = partial(
        ops.chunk_gated_delta_rule,
        *inputs,
        cu_seqlens=bounds(lengths),
        states=pool,
        has_initial_state=True,
        state_v_first=False,
    )
    q, k, v, g, beta = (tensor.nbytes for tensor in inputs)
    # flash-linear-attention's stages, with what each keeps for the next.
    kkt, solved, chunk_states = g * _CHUNK, beta * _CHUNK, v * _HEAD // _CHUNK
    chain = (
        2 * g,
        k + g + beta + kkt,
        kkt + solved,
        k + v + g + beta + solved + 2 * v,
        k + 2 * v + g + 2 * pool.nbytes + chunk_states + v,
        q + k + v + g + chunk_states + v,
    )
    name = f"chunk {model} TP{tp}, {sum(lengths)} tokens in {len(lengths)}"
    return Workload(name, call, q + k + 2 * v + g + beta + 2 * pool.nbytes, chain, CHUNK_LIMITS)


def delta_update(model: str, tp: int, sequences: int) -> Workload:
    inputs, pool = _delta_inputs(model, tp, [1] * sequences)
    cu_seqlens = bounds([1] * sequences)
    call = partial(
        ops.gated_delta_rule_update, *inputs, pool, cu_seqlens=cu_seqlens, state_v_first=False
    )
    q, k, v, g, beta = (tensor.nbytes for tensor in inputs)
    state = pool.nbytes
    # Decay, prediction, the rank-one update, and the output.
    chain = (g + 2 * state, k + state + v, k + 2 * v + beta + 2 * state, q + state + v)
    name = f"update {model} TP{tp}, {sequences} sequences"
    return Workload(name, call, q + k + 2 * v + g + beta + 2 * state, chain, UPDATE_LIMITS)


def workloads() -> Iterator[Workload]:
    yield convolution("27B", 2, [2048])
    yield convolution("27B", 1, [700, 3, 200, 121])
    yield convolution("9B", 4, [256])
    yield convolution("0.8B", 16, [4096])
    yield convolution("27B", 2, [1] * 256)
    yield chunked_delta("27B", 2, [1024])
    yield chunked_delta("9B", 1, [500, 64, 260, 130])
    yield delta_update("27B", 2, 32)


def count(workload: Workload, npu: EmulatedNpu) -> Count:
    before = npu.launches
    with route_cpu_tensors(npu):
        workload.call()
    launches, cores, minimum = npu.launches - before, npu.counters(), workload.minimum_bytes
    cubes = [core.work for core in cores[::3]]
    vectors = [core.work for index, core in enumerate(cores) if index % 3]
    figures = {
        "traffic": sum(core.tensor_bytes for core in cores) / minimum,
        "exchange": sum(core.workspace_bytes for core in cores) / minimum,
        "imbalance": max(
            max(work) * len(work) / sum(work) for work in (cubes, vectors) if any(work)
        ),
    }
    failures = [
        f"{name} is {figures[name]:.2f}, over {limit}"
        for name, limit in asdict(workload.limits).items()
        if figures[name] > limit
    ]
    if launches != 1:
        failures.append(f"{launches} launches, expected 1")
    return Count(
        workload=workload.name,
        launches=launches,
        chain_launches=len(workload.chain),
        chain_traffic=sum(workload.chain) / minimum,
        failures=failures,
        **figures,
    )


def print_counts(counts: Sequence[Count]) -> None:
    table = Table(
        *("workload", "launches (unfused)", "tensor bytes (unfused)", "exchange", "imbalance"),
        title=f"Ascend, counted on the models of {BLOCKS} AI cores; bytes over the minimum",
    )
    for row in counts:
        table.add_row(
            row.workload,
            f"{row.launches} ({row.chain_launches})",
            f"{row.traffic:.2f} ({row.chain_traffic:.2f})",
            f"{row.exchange:.2f}",
            f"{row.imbalance:.2f}",
        )
    console = Console(width=max(Console().width, 110))
    console.print(table)
    for row in counts:
        for failure in row.failures:
            console.print(f"[red]FAILED[/] {row.workload}: {failure}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, help="where to write the JSON report")
    report = parser.parse_args(argv).report
    if report:
        report.unlink(missing_ok=True)
    npu = EmulatedNpu("model", BLOCKS)
    counts = [count(workload, npu) for workload in workloads()]
    print_counts(counts)
    passed = not any(row.failures for row in counts)
    if report:
        results = [asdict(row) for row in counts]
        write_report(
            report, "ascend-counts", None, passed, results, evidence={"ascend": "emulated"}
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
