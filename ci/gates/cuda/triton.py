"""The Triton kernels' speed gate, which needs no GPU.

It compiles what DeepSeek-V4-Flash would launch, and counts one token's traffic in the emulator.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from triton import knobs

from ci.emulators.cuda import A100, B200, H100, L4, Chip, Mode
from ci.emulators.cuda.triton import AbsentGpu, EmulatedTriton
from prefillkit.bench.flags import Parser
from prefillkit.ops import index_topk
from prefillkit.ops.hyper_connection import hyper_collapse, hyper_expand
from prefillkit.ops.linear import gated_linear, linear, routed_experts
from prefillkit.ops.linear.samples import random_weight
from prefillkit.ops.runtime.gating.case import BF16, FP32
from prefillkit.ops.runtime.library.selection import route_cpu_tensors
from prefillkit.ops.runtime.triton.backend import Step

from ...build.cuda import CudaBuild, cuda_builds
from .traffic import SECTOR_BYTES

#: For one token, over the bytes of the matrix and its scales.
MOST_TRAFFIC = 1.3
_HIDDEN, _WIDTH, _EXPERTS, _CHOSEN = 4096, 2048, 256, 6
_TENSOR_CORES, _WIDE_COPY = r"mma\.sync|wgmma\.mma|tcgen05\.mma", r"cp\.async\.cg"
_WIDE_LOAD = r"ld\.global\.v4\.b32"
#: Patterns that each kernel's PTX must have.
_INTENTS = {
    "multiply": (_TENSOR_CORES, _WIDE_COPY),
    "sort_pairs": (),
    "combine": (r"st\.global\.v4",),
    "score": (_TENSOR_CORES, _WIDE_COPY),
    "select": (_WIDE_LOAD,),
    "project": (_TENSOR_CORES, _WIDE_COPY),
    "collapse": (_WIDE_LOAD,),
    "expand": (_WIDE_LOAD,),
}


def _unset(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    """Nothing reads it, so it takes no memory."""
    return torch.empty(shape, dtype=dtype)


def _weight(format: str, *shape: int) -> tuple[Tensor, Tensor]:
    *stack, outputs, inputs = shape
    if format == "fp4":
        codes = _unset(*stack, outputs, inputs // 2, dtype=torch.uint8)
        return codes, _unset(*stack, outputs, inputs // 32, dtype=torch.uint8)
    codes = _unset(*shape, dtype=torch.float8_e4m3fn)
    return codes, _unset(*stack, outputs // 128, inputs // 128, dtype=torch.uint8)


def _linear(format: str, tokens: int) -> None:
    linear(_unset(tokens, _HIDDEN), *_weight(format, _WIDTH, _HIDDEN))


def _gated(format: str, tokens: int) -> None:
    layer = _weight(format, _WIDTH, _HIDDEN)
    gated_linear(_unset(tokens, _HIDDEN), *layer, *layer, 10.0)


def _experts(format: str, tokens: int) -> None:
    routes = (_unset(tokens, _CHOSEN, dtype=dtype) for dtype in (torch.int64, FP32))
    up, down = (_weight(format, _EXPERTS, *s) for s in ((_WIDTH, _HIDDEN), (_HIDDEN, _WIDTH)))
    weights = up[0], up[0], down[0], up[1], up[1], down[1]
    routed_experts(_unset(tokens, _HIDDEN), next(routes), next(routes), *weights, 10.0)


def _indexer(tokens: int) -> None:
    weights, ranges = _unset(tokens, 64, dtype=FP32), _unset(tokens, 2, dtype=torch.int64)
    index_topk(_unset(tokens, 64, 128), _unset(8192, 128), weights, ranges, 512)


def _connections(tokens: int) -> None:
    streams, projection = _unset(tokens, 4, _HIDDEN), _unset(24, 4 * _HIDDEN, dtype=FP32)
    base, scale = _unset(24, dtype=FP32), _unset(3, dtype=FP32)
    out, mixing = hyper_collapse(streams, projection, base, scale, 20, 1e-6, 1e-6)
    hyper_expand(streams, out, mixing[:, :4], mixing[:, 4:].view(tokens, 4, 4))


#: Each takes a number of tokens.
CALLS: dict[str, Callable[[int], None]] = {
    "FP8 linear": partial(_linear, "fp8"),
    "FP4 experts": partial(_experts, "fp4"),
    "indexer": _indexer,
    "connections": _connections,
}
_RARER_CALLS = {
    "FP4 linear": partial(_linear, "fp4"),
    "FP8 gated": partial(_gated, "fp8"),
    "FP8 experts": partial(_experts, "fp8"),
}
#: These reach every tile, and the first two are a decode step and a prefill.
_TOKENS = (1, 8192, 32, 256, 1024, 2048)


def steps_of(call: Callable[[], object], chip: Chip) -> list[Step]:
    gpu = AbsentGpu(chip)
    with route_cpu_tensors(gpu, as_device=True):
        call()
    return gpu.steps


@cache
def _usage(cubin: bytes) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        dump = subprocess.check_output(command, text=True)
    return {name: int(amount) for name, amount in re.findall(r"\b([A-Z]+):(\d+)", dump)}


def problems_of(step: Step, chip: Chip) -> Iterator[str]:
    launch, kernel, _ = step
    used = _usage(kernel.asm["cubin"])
    if spilled := used["STACK"] + used["LOCAL"]:
        yield f"it spills {spilled} bytes"
    if kernel.metadata.shared > chip.most_shared_bytes:
        yield f"it needs {kernel.metadata.shared} bytes of shared memory, more than the chip has"
    for pattern in _INTENTS[launch.kernel]:
        if not re.search(pattern, kernel.asm["ptx"]):
            yield f"no instruction matches {pattern}"


def check_machine_code(*, nightly: bool) -> tuple[Table, list[str]]:
    chips = (A100, L4, H100, B200) if nightly else (H100,)
    names = [f"sm_{chip.architecture}" for chip in chips]
    table, problems = Table("call", "tokens", *names, title="Registers of each launch"), []
    for name, call in (CALLS | _RARER_CALLS if nightly else CALLS).items():
        for tokens in _TOKENS if nightly else _TOKENS[:2]:
            cells = []
            for chip, label in zip(chips, names, strict=True):
                steps = steps_of(partial(call, tokens), chip)
                cells.append(" ".join(str(_usage(s[1].asm["cubin"])["REG"]) for s in steps))
                problems += [
                    f"{name}, {tokens} tokens, {step[0].kernel} on {label}: {problem}"
                    for step in steps
                    for problem in problems_of(step, chip)
                ]
            table.add_row(name, str(tokens), *cells)
    return table, problems


def one_token_traffic(gpu: EmulatedTriton, format: str, outputs: int) -> dict[str, float]:
    """`gpu` is a fresh one in Mode.COUNT_TRAFFIC."""
    weight, scale = random_weight(format, outputs, _HIDDEN)
    assert scale is not None
    with route_cpu_tensors(gpu, as_device=True):
        linear(torch.randn(1, _HIDDEN, dtype=BF16), weight, scale)
    own, launches = (weight.nbytes + scale.nbytes) / SECTOR_BYTES, gpu.gpu.launches
    return {
        "DRAM": sum(launch.dram_sectors for launch in launches) / own,
        "L2": sum(launch.l2_sectors for launch in launches) / own,
    }


def check_traffic(build: CudaBuild) -> tuple[Table, list[str]]:
    title = "One token's emulated traffic, over the matrix's bytes"
    table, problems = Table("matrix", "DRAM", "L2", title=title), []
    for format, outputs in (("fp4", _WIDTH), ("fp8", 512)):
        found = one_token_traffic(EmulatedTriton(build, H100, Mode.COUNT_TRAFFIC), format, outputs)
        name = f"{format.upper()} {outputs} x {_HIDDEN}"
        table.add_row(name, *(f"{ratio:.3f}" for ratio in found.values()))
        problems += [
            f"{name}: {level} traffic is {ratio:.3f} times its bytes, expected {MOST_TRAFFIC}"
            for level, ratio in found.items()
            if ratio > MOST_TRAFFIC
        ]
    return table, problems


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("variant", choices=cuda_builds(), help="whose emulator to use")
    parser.add_argument("--nightly", action="store_true", help="every chip and every tile")
    options = parser.parse_args(argv)
    build = cuda_builds()[options.variant]
    if not build.library.exists():
        parser.error(f"{build.library} is missing. Run: ci/nox -s cuda -- {build.variant.name}")
    traffic, traffic_problems = check_traffic(build)
    code, code_problems = check_machine_code(nightly=options.nightly)
    Console(width=max(Console().width, 110)).print(traffic, code)
    for problem in traffic_problems + code_problems:
        print(f"FAILED {problem}")
    return 1 if traffic_problems or code_problems else 0


if __name__ == "__main__":
    sys.exit(main())
