"""Builds the emulator, and links the CUDA library's object files against it."""

import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from ci.build.cuda import CudaBuild

_SOURCES = Path(__file__).parent
# The emulator runs where it is built. Contraction would fuse what PTX rounds twice.
_FLAGS = ("-std=c++20", "-O2", "-fPIC", "-march=native", "-ffp-contract=off", "-fno-math-errno")


def _make(target: Path, inputs: Sequence[Path], *arguments: str | Path) -> Path:
    if target.exists() and all(i.stat().st_mtime < target.stat().st_mtime for i in inputs):
        return target
    draft = target.with_name(f"{os.getpid()}-{target.name}")
    subprocess.run([os.environ.get("CXX", "g++"), *arguments, "-o", draft], check=True)
    return draft.replace(target)


@cache
def link_emulator(build: CudaBuild) -> Path:
    """A library like the plugin's, but with the emulator in place of cudart."""
    folder = build.folder / "emulator"
    folder.mkdir(exist_ok=True)
    shared_inputs = [Path(__file__), *_SOURCES.glob("*.h")]

    def compile_source(source: Path) -> Path:
        options = (*_FLAGS, "-isystem", build.headers, "-c", source)
        return _make(folder / f"{source.stem}.o", [source, *shared_inputs], *options)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = [*build.objects, *pool.map(compile_source, sorted(_SOURCES.glob("*.cpp")))]
    # Without -Bsymbolic, the calls would bind to the real cudart that torch has loaded.
    return _make(folder / "libemulated.so", parts, "-shared", "-Wl,-Bsymbolic,-z,defs", *parts)
