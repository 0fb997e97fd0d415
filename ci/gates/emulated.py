"""The accuracy cases on a CUDA wheel without a GPU.

The emulator runs the PTX that is inside the installed wheel. The wheel's library has cudart linked
in, so the host code comes from the object files that the library was linked from.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ci.emulators.cuda import A100, H100, EmulatedGpu, Mode
from prefillkit.ops.runtime.library.backend import Backend
from prefillkit.ops.runtime.library.plugins import find_plugin

from ..build.cuda import CudaBuild, cuda_builds
from .accuracy import verdict_on
from .cases import all_cases
from .command import gate_parser, run_gate
from .report import GateError, Verdict
from .targets import Target

#: One chip for each PTX target.
_CHIPS = (A100, H100)
#: Larger cases take the emulator too long. `ci/nox -s cuda` runs more, and looks for races.
_MOST_COST = 100_000


def _gate(options: argparse.Namespace, _: list[Target]) -> Verdict:
    known = cuda_builds()
    if (name := options.wheel.name.split("-")[0].partition("_")[2]) not in known:
        raise GateError(f"--wheel is {options.wheel}, expected one for {' or '.join(known)}")
    library = find_plugin(name).load(Backend).path
    build = CudaBuild(known[name].variant, options.cache, library, options.objects)
    if not build.objects:
        raise GateError(f"{options.objects} has no object files; build the wheel again")
    build.folder.mkdir(parents=True, exist_ok=True)
    # An earlier link may be of another wheel's objects.
    for stale in build.folder.rglob("*.so"):
        stale.unlink()
    gpus = (EmulatedGpu(build, chip, Mode.BOUNDS_ONLY) for chip in _CHIPS)
    targets = [Target.emulated(f"cuda:sm_{gpu.chip.architecture}", gpu) for gpu in gpus]
    return verdict_on([c for c in all_cases() if not c.large and c.cost <= _MOST_COST], targets)


def main(argv: Sequence[str] | None = None) -> int:
    parser = gate_parser(__doc__, needs_wheel=True)
    parser.add_argument("--objects", type=Path, required=True, help="kept by the wheel's build")
    parser.add_argument("--cache", type=Path, required=True, help="where the emulator is built")
    return run_gate("emulated", _gate, parser.parse_args(argv))


if __name__ == "__main__":
    sys.exit(main())
