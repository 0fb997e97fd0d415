"""Builds the Ascend library for the host, from the product's own sources."""

import fcntl
import hashlib
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Literal

from ci.toolchains import conda_prefix, pto_include

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
_OBJECTS = ROOT / "build" / "ascend-emulator"

#: Huawei's CPU simulator, or PTO's real A2/A3 backend on our models of its intrinsics.
Route = Literal["simulator", "model"]
CORES = ("cube", "vector")

_DEVICE_SOURCES = "ops/*/ascend/device.cpp"
# Without contraction, the two routes round alike.
_FLAGS = ["-O2", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-ffp-contract=off"]
_FLAGS += ["-mf16c", "-mavx2"] if platform.machine() == "x86_64" else []
_WARNINGS = ["-Wall", "-Wextra", "-Werror"]
_CORE_MACROS = {"cube": "-D__DAV_CUBE__", "vector": "-D__DAV_VEC__"}
_KERNEL_FLAGS = {
    "simulator": ["-std=c++20", f"-include{HERE}/simulator.h"],
    # bisheng's C++17. PTO's templates name intrinsics that only some of their uses reach.
    "model": [
        "-std=c++17",
        "-Wc++20-extensions",
        "-fdelayed-template-parsing",
        f"-include{HERE}/backend.h",
    ],
}


class BuildError(Exception):
    """The compiler or the linker refused."""


@cache
def compiler() -> str:
    """Clang 19, from the machine or else from conda-forge."""
    return shutil.which("clang++-19") or str(conda_prefix("clang", "clangxx=19") / "bin/clang++")


def run_compiler(*arguments: str | Path) -> None:
    done = subprocess.run([compiler(), *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise BuildError(done.stderr)


def kernel_flags(route: Route, core: str) -> list[str]:
    """How device code is compiled for one kind of core."""
    headers = ["-isystem", str(pto_include()), f"-I{HERE}"]
    # The launches lose their `stream`.
    strict = [*_WARNINGS, "-Wno-unused-parameter"]
    return [*_FLAGS, *strict, *headers, *_KERNEL_FLAGS[route], _CORE_MACROS[core]]


def build_library(route: Route, kernels: Path = ROOT) -> Path:
    """The library, with the kernels from the ops/ under `kernels`. Unchanged parts are reused."""
    _OBJECTS.mkdir(parents=True, exist_ok=True)
    # Parallel test workers take turns, so that each part compiles once.
    with (_OBJECTS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return _build_library(route, kernels)


def _build_library(route: Route, kernels: Path) -> Path:
    host_flags = [*_FLAGS, *_WARNINGS, f"-I{HERE}", f"-I{ROOT}", '-DPK_BACKEND_NAME="ascend"']
    harness = [*HERE.glob("*.cpp"), *(HERE.glob("model/*.cpp") if route == "model" else ())]
    # Altered kernels run only briefly, so they are not worth optimising.
    level = "-O2" if kernels == ROOT else "-O0"
    jobs = [
        (_with_plain_calls(source, core), [*kernel_flags(route, core), f"-I{source.parent}", level])
        for source in kernels.glob(_DEVICE_SOURCES)
        for core in CORES
    ]
    host = {ROOT / "ops/runtime/entry.cpp", *ROOT.glob("ops/*/ascend/*.cpp")}
    host -= set(ROOT.glob(_DEVICE_SOURCES))
    jobs += [(source, [*host_flags, "-std=c++17"]) for source in host]
    jobs += [(source, [*host_flags, "-std=c++20"]) for source in harness]
    compiler()  # Installed here, not by two threads at once.
    with ThreadPoolExecutor(2) as pool:
        objects = sorted(pool.map(lambda job: _compile(*job), jobs))
    # conda-forge's libstdc++ is newer than the one that Python has loaded.
    link = ["-shared", "-pthread", "-static-libstdc++", "-Wl,-z,defs", *map(str, objects)]
    link += [f"-Wl,--version-script={ROOT}/ops/runtime/exports.map"]
    library = _OBJECTS / f"{route}-{_digest(*link)}.so"
    _make(library, link)
    return library


def _with_plain_calls(device_source: Path, core: str) -> Path:
    """A copy with plain calls for its launches, and with the core's name on its functions."""
    text = device_source.read_text()
    text = re.sub(r"<<<plan\.blocks, nullptr, stream>>>", "", text)
    text = text.replace("void launch_", f"void {core}_launch_")
    source = _OBJECTS / f"{core}-{_digest(text)}.cpp"
    if not source.exists():
        source.write_text(text)
    return source


def _compile(source: Path, flags: Sequence[str]) -> Path:
    command = [compiler(), *flags, str(source)]
    expanded = subprocess.run([*command, "-E", "-P"], capture_output=True, text=True, check=False)
    # Include paths are left out: they matter only through the text that they bring in.
    options = [flag for flag in flags if not flag.startswith("-I")]
    output = _OBJECTS / f"{source.stem}-{_digest(compiler(), *options, expanded.stdout)}.o"
    _make(output, [*flags, "-c", str(source)])
    return output


def _make(output: Path, arguments: Sequence[str]) -> None:
    if not output.exists():
        with tempfile.TemporaryDirectory(dir=_OBJECTS) as scratch:
            run_compiler(*arguments, "-o", Path(scratch) / output.name)
            (Path(scratch) / output.name).replace(output)


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]
