"""The libraries for one GPU machine, built with nvcc alone, and laid out as if installed."""

import hashlib
import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_PACKAGES = {
    "src": ".",
    **{name: f"prefillkit/{name}" for name in ("ops", "models", "distributed")},
}


def _digest(texts: Sequence[str], files: Sequence[Path]) -> str:
    """Of contents, because copying a checkout to another machine renews the files' times."""
    parts = [*map(str.encode, texts), *(file.read_bytes() for file in sorted(files))]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _machine_code(ops: Path, architecture: int) -> list[str]:
    """What the driver would take from a wheel: the newest of the GPU's generation that it runs."""
    shipped = (ops / "runtime/cuda/chips.flags").read_text().split()
    runs = range(architecture // 10 * 10, architecture + 1)
    return [flag for flag in shipped if int(flag.rpartition("_")[2]) in runs][-1:]


def _build(
    nvcc: str, ops: Path, sources: Sequence[Path], flags: Sequence[str], folder: Path, until: float
) -> Path:
    """A library from these sources. What is in `folder` already is reused."""
    folder.mkdir(parents=True, exist_ok=True)
    exports = ops / "runtime/exports.map"
    version = subprocess.check_output([nvcc, "--version"], text=True)

    def make(target: Path, label: object, *arguments: str | Path) -> Path:
        if not target.exists():
            draft = target.with_name(f"draft-{target.name}")
            subprocess.run([nvcc, *arguments, "-o", draft], check=True, timeout=until - time.time())
            draft.replace(target)
            print(f"built {label}", flush=True)
        return target

    def compile_source(source: Path) -> Path:
        name = source.relative_to(ops)
        # An operator includes only its own files and the runtime's.
        homes = {ops / "runtime", ops / name.parts[0]}
        globs = ("*.h", f"{source.parent.name}/**/*h", "cuda/nvcc.flags")
        headers = [file for home in homes for glob in globs for file in home.glob(glob)]
        target = folder / f"{source.stem}-{_digest([version, *flags], [source, *headers])}.o"
        return make(target, name, *flags, "-c", source)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_source, sources))
    library = folder / f"{_digest([each.name for each in objects], [exports])}.so"
    # As in CMake's build. A device link would add a stub for nvcc's default chip.
    link = ("-shared", "--no-device-link", f"-Xlinker=--version-script={exports}")
    make(library, "the library", *link, *objects)
    for stale in {*folder.iterdir()} - {library, *objects}:
        stale.unlink()
    return library


def compile_library(nvcc: str, ops: Path, architecture: int, folder: Path, until: float) -> Path:
    """A wheel's library, less other chips' code."""
    options = f"--options-file={ops / 'runtime/cuda/nvcc.flags'}"
    # Line numbers are for compute-sanitizer, and change no instruction.
    flags = (options, *_machine_code(ops, architecture), "-lineinfo", '-DPK_BACKEND_NAME="cuda"')
    sources = [ops / "runtime/entry.cpp", *sorted(ops.glob("*/cuda/*.cu"))]
    return _build(nvcc, ops, sources, flags, folder, until)


def compile_cpu_library(nvcc: str, ops: Path, folder: Path, until: float) -> Path:
    """With only the portable level, by nvcc's host compiler. Triton's calls are checked by it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "built_levels.h").write_text(
        "#define PK_CPU_LEVELS(X, ...) X(portable, __VA_ARGS__)\n"
    )
    host = "-fPIC,-fvisibility=hidden,-ffp-contract=off,-fno-strict-aliasing,-Wno-psabi"
    names = ('-DPK_BACKEND_NAME="cpu"', "-DPK_ISA=portable", "-DPK_ISA_portable")
    flags = ("-std=c++17", "-O1", f"-Xcompiler={host}", *names, f"-I{folder}")
    sources = [ops / "runtime/entry.cpp", *sorted(ops.glob("*/cpu/*.cpp"))]
    for_any_chip = [source for source in sources if source.name != "amx.cpp"]
    return _build(nvcc, ops, for_any_chip, flags, folder / "objects", until)


def _declare(site: Path, name: str, entry_points: str = "") -> None:
    folder = site / f"{name}-0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(entry_points)


def lay_out(checkout: Path, site: Path, library: Path, cpu_library: Path, variant: str) -> None:
    """Make `site` hold the core and a plugin."""
    shutil.rmtree(site, ignore_errors=True)
    for source, target in _PACKAGES.items():
        shutil.copytree(checkout / source, site / target)
    shutil.copy(cpu_library, site / "prefillkit/ops/runtime/libprefillkit_cpu.so")
    _declare(site, "prefillkit")
    plugin = site / f"prefillkit_{variant}"
    plugin.mkdir()
    (plugin / "__init__.py").touch()
    shutil.copy(library, plugin / "libprefillkit_cuda.so")
    _declare(site, plugin.name, f"[prefillkit.plugins]\n{variant} = {plugin.name}\n")
