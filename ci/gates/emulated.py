"""The accuracy cases on a CUDA wheel without a GPU.

The emulator runs the PTX that is inside the installed wheel. The wheel's library has cudart linked
in, so the host code comes from the object files that the library was linked from.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ci.emulators.cuda import A100, H100, EmulatedGpu, Mode
from prefillkit.ops.runtime.library.backend import Backend
from prefillkit.ops.runtime.library.plugins import find_plugin

from ..build.cuda import CudaBuild, cuda_builds
from .accuracy import run_and_report
from .cases import all_cases
from .command import gate_parser, run_gate
from .report import GateError
from .targets import Target

#: One chip for each PTX target.
_CHIPS = (A100, H100)
#: Larger cases take the emulator too long. `ci/nox -s cuda` runs more, and looks for races.
_MOST_COST = 100_000


@dataclass(frozen=True)
class _WheelBuild(CudaBuild):
    installed: Path
    object_folder: Path
    toolkit_folder: Path
    cache: Path

    @property
    def folder(self) -> Path:
        return self.cache

    @property
    def library(self) -> Path:
        return self.installed

    @property
    def objects(self) -> list[Path]:
        return sorted(self.object_folder.glob("*.o"))

    @property
    def toolkit(self) -> Path:
        return self.toolkit_folder


def main(argv: Sequence[str] | None = None) -> int:
    parser = gate_parser(__doc__)
    parser.add_argument("--objects", type=Path, required=True, help="kept by the wheel's build")
    parser.add_argument("--toolkit", type=Path, required=True, help="the CUDA that built it")
    parser.add_argument("--cache", type=Path, required=True, help="where the emulator is built")
    options = parser.parse_args(argv)
    if not options.wheel:
        parser.error("--wheel is required")

    def gate(_: list[Target]) -> bool:
        known = cuda_builds()
        if (name := options.wheel.name.split("-")[0].partition("_")[2]) not in known:
            raise GateError(f"--wheel is {options.wheel}, expected one for {' or '.join(known)}")
        if not (options.toolkit / "bin" / "cuobjdump").is_file():
            raise GateError(f"--toolkit is {options.toolkit}, expected a folder with bin/cuobjdump")
        variant = known[name].variant
        library = find_plugin(variant.name).load(Backend).path
        build = _WheelBuild(variant, library, options.objects, options.toolkit, options.cache)
        if not build.objects:
            raise GateError(f"{options.objects} has no object files; build the wheel again")
        build.folder.mkdir(parents=True, exist_ok=True)
        # An earlier link may be of another wheel's objects.
        for stale in build.folder.rglob("*.so"):
            stale.unlink()
        gpus = (EmulatedGpu(build, chip, Mode.BOUNDS_ONLY) for chip in _CHIPS)
        cpu = torch.device("cpu")
        targets = [Target(f"cuda:sm_{gpu.chip.architecture}", gpu, cpu, "emulated") for gpu in gpus]
        cases = [case for case in all_cases() if not case.large and case.cost <= _MOST_COST]
        return run_and_report("emulated", options, cases, targets, complete=True)

    return run_gate(options, gate)


if __name__ == "__main__":
    sys.exit(main())
