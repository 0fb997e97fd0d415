"""The speed gate that needs no GPU: machine code as intended, and traffic within its budget."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from rich.console import Console
from rich.table import Table

from ci.emulators.cuda import H100, EmulatedGpu, Launch, Mode
from prefillkit.bench import shapes
from prefillkit.bench.flags import Parser

from ...build.cuda import CudaBuild, cuda_builds
from .machine_code import INTENTS, MULTIPROCESSORS, kernel_name, read_machine_code
from .traffic import BUDGETS, measure_traffic

_CPU = torch.device("cpu")


def check_traffic(build: CudaBuild, launches: dict[str, Launch]) -> tuple[Table, list[str]]:
    """Also fills `launches` with one launch of each kernel that ran."""
    columns = ("workload", "launches", "DRAM", "budget", "L2", "budget", "bank conflicts")
    table, problems = Table(*columns, title="Emulated traffic, over the least possible"), []
    for name in shapes.names_for(shapes.Use.CUDA_TRAFFIC):
        if not (budget := BUDGETS.get(name)):
            problems.append(f"{name} has no budget")
            continue
        chip = replace(H100, multiprocessors=budget.multiprocessors)
        gpu = EmulatedGpu(build, chip, Mode.COUNT_TRAFFIC)
        found = measure_traffic(shapes.build(name, _CPU), gpu)
        launches |= {kernel_name(launch.kernel): launch for launch in gpu.launches}
        problems += [f"{name}: {problem}" for problem in found.problems(budget)]
        ratios = (f"{ratio:.2f}" for ratio in (found.dram, budget.dram, found.l2, budget.l2))
        table.add_row(name, str(found.launches), *ratios, str(found.bank_conflicts))
    return table, problems


def check_machine_code(build: CudaBuild, launches: Mapping[str, Launch]) -> tuple[Table, list[str]]:
    built = build.architectures
    problems = [f"the limits of sm_{a} are not known" for a in built if a not in MULTIPROCESSORS]
    architectures = [architecture for architecture in built if architecture in MULTIPROCESSORS]
    cells: dict[str, dict[int, tuple[int, int]]] = defaultdict(dict)
    for architecture in architectures:
        for code in read_machine_code(build, architecture):
            # A general kernel is launched like its fast twin.
            launch = launches[code.kernel.removesuffix("_any")]
            shape = launch.threads, launch.dynamic_shared_bytes
            problems += [f"{code.kernel} on sm_{architecture}: {p}" for p in code.problems(*shape)]
            row, cell = cells[code.kernel], (code.registers, code.resident_warps(*shape))
            row[architecture] = max(row.get(architecture, cell), cell)

    names = (f"sm_{architecture}" for architecture in architectures)
    table = Table("kernel", *names, title="Registers / resident warps")
    for kernel in INTENTS:
        missing = [a for a in architectures if a not in cells[kernel]]
        if missing or not architectures:
            problems.append(f"{kernel} has no machine code for {missing or 'any chip'}")
        else:
            table.add_row(kernel, *("{} / {}".format(*cell) for cell in cells[kernel].values()))
    return table, problems


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("variant", choices=cuda_builds(), help="as built by `ci/nox -s cuda`")
    build = cuda_builds()[parser.parse_args(argv).variant]
    if not build.library.exists():
        parser.error(f"{build.library} is missing. Run: ci/nox -s cuda -- {build.variant.name}")
    launches: dict[str, Launch] = {}
    traffic, traffic_problems = check_traffic(build, launches)
    code, code_problems = check_machine_code(build, launches)
    Console(width=max(Console().width, 100)).print(traffic, code)
    built = [f"sm_{architecture}" for architecture in build.architectures]
    if others := [a for a in build.variant.architectures if "sm_" in a and a not in built]:
        print(f"Not built, so not checked: {', '.join(others)}. The session's --nightly adds them")
    for problem in traffic_problems + code_problems:
        print(f"FAILED {problem}")
    return 1 if traffic_problems or code_problems else 0


if __name__ == "__main__":
    sys.exit(main())
