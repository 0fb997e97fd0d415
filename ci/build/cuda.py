"""A built CUDA plugin, and what can be read from its library."""

import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..toolchains import conda_prefix
from ..variants import Variant, all_variants

_BUILD = Path(__file__).parents[2] / "build"


@dataclass(frozen=True)
class CudaBuild:
    variant: Variant
    #: Where its emulator is built, and in `ci/nox -s cuda` the plugin too.
    folder: Path
    library: Path
    #: Holds the object files that the library was linked from.
    object_folder: Path

    @classmethod
    def under(cls, home: Path, variant: Variant) -> "CudaBuild":
        """As CMake lays it out."""
        tree = home / variant.name / "cmake"
        objects = tree / "CMakeFiles" / "prefillkit_cuda.dir"
        return cls(variant, tree.parent, tree / "libprefillkit_cuda.so", objects)

    @property
    def objects(self) -> list[Path]:
        return sorted(self.object_folder.rglob("*.o"))

    @property
    def toolkit(self) -> Path:
        return conda_prefix(self.variant.name, *self.variant.conda)

    @property
    def headers(self) -> Path:
        return next(self.toolkit.glob("targets/*/include"))

    @property
    def architectures(self) -> list[int]:
        """The chips for which the library holds machine code."""
        return sorted({int(n) for n in re.findall(r"sm_(\d+)\.cubin", self.dump("--list-elf"))})

    def dump(self, *options: str) -> str:
        return _cuobjdump(self.toolkit / "bin", self.library, *options)

    def ptx(self, architecture: int) -> str:
        """The PTX that a chip's machine code comes from: the newest that is not newer than it."""
        return _ptx_for(self.dump("-ptx"), architecture)


def cuda_builds() -> dict[str, CudaBuild]:
    variants = (each for each in all_variants().values() if each.backend == "cuda")
    return {each.name: CudaBuild.under(_BUILD, each) for each in variants}


@cache
def _ptx_for(dump: str, architecture: int) -> str:
    modules = re.findall(r"^\.version .*?(?=^Fatbin |\Z)", dump, re.M | re.S)
    targets = [int(re.findall(r"\.target sm_(\d+)", module)[0]) for module in modules]
    best = max(target for target in targets if target <= architecture)
    return "".join(m for m, target in zip(modules, targets, strict=True) if target == best)


@cache
def _cuobjdump(tools: Path, library: Path, *options: str) -> str:
    command = [str(tools / "cuobjdump"), *options, str(library)]
    # It runs nvdisasm by name.
    return subprocess.check_output(command, text=True, env={"PATH": str(tools)})
