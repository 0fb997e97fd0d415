"""The Ascend speed gate that needs no NPU: launches, memory traffic and balance across cores.

The figures are counted while the kernels run on the instruction models. They are not timings.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from ci.emulators.ascend import EmulatedNpu
from prefillkit.bench.flags import Parser
from prefillkit.bench.shapes import Use, build, names_for
from prefillkit.bench.workloads import HEAD_DIM, Convolution, DeltaRule, DeltaUpdate, Workload
from prefillkit.ops.runtime.selection import route_cpu_tensors

from .report import GateError, clear_report, write_report

#: An Ascend910B2 has this many AI cores.
BLOCKS = 24
_CHUNK = 64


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
class Expected:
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


def _convolution(work: Convolution) -> Expected:
    minimum = 2 * work.x.nbytes + work.weight.nbytes + 2 * work.options["conv_states"].nbytes
    q, v = (work.x[:, : work.options[name]].nbytes for name in ("q_dim", "v_dim"))
    # Convolution with SiLU, a norm each for Q and K, and a copy that makes V contiguous.
    return Expected(minimum, (minimum, 2 * q, 2 * q, 2 * v), CONV_LIMITS)


def _chunked_delta(work: DeltaRule) -> Expected:
    q, k, v, g, beta = (tensor.nbytes for tensor in work.tokens)
    state = work.states.nbytes
    # flash-linear-attention's stages, with what each keeps for the next.
    kkt, solved, chunk_states = g * _CHUNK, beta * _CHUNK, v * HEAD_DIM // _CHUNK
    chain = (
        2 * g,
        k + g + beta + kkt,
        kkt + solved,
        k + v + g + beta + solved + 2 * v,
        k + 2 * v + g + 2 * state + chunk_states + v,
        q + k + v + g + chunk_states + v,
    )
    return Expected(q + k + 2 * v + g + beta + 2 * state, chain, CHUNK_LIMITS)


def _delta_update(work: DeltaUpdate) -> Expected:
    q, k, v, g, beta = (tensor.nbytes for tensor in work.tokens)
    state = work.states.nbytes
    # Decay, prediction, the rank-one update, and the output.
    chain = (g + 2 * state, k + state + v, k + 2 * v + beta + 2 * state, q + state + v)
    return Expected(q + k + 2 * v + g + beta + 2 * state, chain, UPDATE_LIMITS)


_EXPECTED: dict[str, Callable[[Any], Expected]] = {
    Convolution.operator: _convolution,
    DeltaRule.operator: _chunked_delta,
    DeltaUpdate.operator: _delta_update,
}


def workloads() -> Iterator[tuple[str, Workload]]:
    return ((name, build(name, torch.device("cpu"))) for name in names_for(Use.ASCEND_COUNTS))


def count(name: str, workload: Workload, npu: EmulatedNpu) -> Count:
    before, expected = npu.launches, _EXPECTED[workload.operator](workload)
    with route_cpu_tensors(npu):
        workload.run()
    launches, cores, minimum = npu.launches - before, npu.counters(), expected.minimum_bytes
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
        f"{figure} is {figures[figure]:.2f}, over {limit}"
        for figure, limit in asdict(expected.limits).items()
        if figures[figure] > limit
    ]
    if launches != 1:
        failures.append(f"{launches} launches, expected 1")
    return Count(
        workload=name,
        launches=launches,
        chain_launches=len(expected.chain),
        chain_traffic=sum(expected.chain) / minimum,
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
    parser = Parser(description=__doc__)
    parser.add_argument("--report", type=Path, help="where to write the JSON report")
    report = parser.parse_args(argv).report
    try:
        if report:
            clear_report(report)
    except GateError as error:
        parser.error(str(error))
    npu = EmulatedNpu("model", BLOCKS)
    counts = [count(name, workload, npu) for name, workload in workloads()]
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
