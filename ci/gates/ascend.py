"""The Ascend speed gate that needs no NPU: launches, memory traffic and balance across cores.

The figures are counted while the kernels' instructions are issued to the models. They are not
timings.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from ci.emulators.ascend import EmulatedNpu
from prefillkit.bench.flags import Parser
from prefillkit.bench.shapes import Use, build, names_for
from prefillkit.ops.conv1d_qkv.workloads import Convolution
from prefillkit.ops.gated_delta.workloads import DeltaRule, DeltaUpdate
from prefillkit.ops.runtime.gating.case import QWEN_HEADS
from prefillkit.ops.runtime.gating.workload import HEAD_DIM, Workload
from prefillkit.ops.runtime.library.selection import route_cpu_tensors

#: An Ascend910B2 has this many AI cores.
BLOCKS = 24
#: The sizes that A2 and A3 come in.
CHIPS = (20, 24)
#: Key heads by value heads, for every size of Qwen3.5 at TP 1 to 8. Where two shapes have the same
#: value heads, it is the one with fewer key heads, whose unfused steps move less.
QWEN_RANKS = {
    heads // tp: key_heads // tp
    for key_heads, heads in sorted({*QWEN_HEADS.values(), (16, 64)})
    for tp in (1, 2, 4, 8)
}
_CHUNK = 64


@dataclass(frozen=True)
class Limits:
    #: Bytes of the call's tensors that move, over the minimum.
    traffic: float
    #: The busiest core's work, over the mean.
    imbalance: float
    #: Bytes from core to core, over the minimum.
    exchange: float = 0.0


CONV_LIMITS = Limits(traffic=1.15, imbalance=1.15)
# Each of a key head's value heads reads q and k.
CHUNK_LIMITS = Limits(traffic=2.0, imbalance=1.25, exchange=4.5)
UPDATE_LIMITS = Limits(traffic=1.05, imbalance=1.05)


@dataclass(frozen=True)
class Expected:
    #: Every input read once, and every output written once.
    minimum_bytes: int
    #: The same for each kernel of the chain that this one replaces.
    chain: Sequence[int]
    limits: Limits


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


def workloads() -> Iterator[tuple[str, Workload, Sequence[int]]]:
    """Each with its name, and the chips to count it on."""
    cpu = torch.device("cpu")
    for name in names_for(Use.ASCEND_COUNTS):
        yield name, build(name, cpu), (BLOCKS,)
    for heads, key_heads in sorted(QWEN_RANKS.items()):
        # With few heads, the longer ones divide worst among 24 cores.
        for tokens in (2048, 2368, 3136) if heads == 2 else (2048,):
            name = f"delta/{key_heads}-{heads}-heads-{tokens}"
            yield name, DeltaRule([tokens], key_heads, heads, cpu), CHIPS


def counting_npu(blocks: int) -> EmulatedNpu:
    npu = EmulatedNpu("model", blocks)
    npu.only_counts = True
    return npu


def count(workload: Workload, npu: EmulatedNpu) -> tuple[dict[str, str], list[str]]:
    """A row of the table, and the limits that the workload breaks."""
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
    # Every byte to or from global memory counts, though the chain is let off its own exchange.
    moved, chain_traffic = figures["traffic"] + figures["exchange"], sum(expected.chain) / minimum
    if moved >= chain_traffic:
        failures.append(f"all bytes are {moved:.2f}, and the unfused steps' {chain_traffic:.2f}")
    if launches != 1:
        failures.append(f"{launches} launches, expected 1")
    row = {
        "launches (unfused)": f"{launches} ({len(expected.chain)})",
        "tensor bytes": f"{figures['traffic']:.2f}",
        "all bytes (unfused)": f"{moved:.2f} ({chain_traffic:.2f})",
        "imbalance": f"{figures['imbalance']:.2f}",
        "busiest": f"{max(core.work for core in cores):,}",
        "path": f"{max(core.path for core in cores):,}",
    }
    return row, failures


def main(argv: Sequence[str] | None = None) -> int:
    Parser(description=__doc__).parse_args(argv)
    rows, failures = [], []
    for name, workload, chips in workloads():
        for blocks in chips:
            row, found = count(workload, counting_npu(blocks))
            rows.append({"workload": name, "cores": str(blocks), **row})
            failures += [f"FAILED {name} on {blocks} cores: {each}" for each in found]
    table = Table(*rows[0], title="Ascend, counted on the models; bytes over the minimum")
    for row in rows:
        table.add_row(*row.values())
    Console(width=max(Console().width, 130)).print(table, *failures, sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
