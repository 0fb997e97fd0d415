"""What must hold of a wheel's files, checked without running them."""

import io
import re
import sys
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from auditwheel.architecture import Architecture
from auditwheel.libc import Libc
from auditwheel.wheel_abi import analyze_wheel_abi
from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from ..gates.report import sha256, write_report
from ..toolchains import conda_prefix
from .source import ROOT
from .steps import ReleaseError, run
from .wheel import Wheel

#: These come with the user's CANN, and must match its driver.
CANN_LIBRARIES = ("libascendcl.so", "libruntime.so")
_ELF_MAGIC = b"\x7fELF"


@dataclass(frozen=True)
class _Subject:
    wheel: Wheel
    library: bytes
    elf: ELFFile

    def section(self, name: str) -> bytes:
        section = self.elf.get_section_by_name(name)
        return bytes(section.data()) if section else b""


def _open(wheel: Wheel) -> _Subject:
    expected = f"libprefillkit_{wheel.variant.backend}.so"
    with zipfile.ZipFile(wheel.path) as archive:
        native = [name for name in archive.namelist() if archive.read(name).startswith(_ELF_MAGIC)]
        if [Path(name).name for name in native] != [expected]:
            raise ReleaseError(f"{wheel.path.name} holds {native}, expected {expected} alone")
        library = archive.read(native[0])
    try:
        return _Subject(wheel, library, ELFFile(io.BytesIO(library)))
    except ELFError as error:
        raise ReleaseError(f"{expected} in {wheel.path.name} is damaged: {error}") from error


def declared_symbols(backend: str) -> set[str]:
    """The C ABI of the operators that have a folder for this backend, as the headers declare it."""
    headers = [folder.parent / "abi.h" for folder in ROOT.glob(f"ops/*/{backend}")]
    headers += ROOT.glob(f"ops/runtime/{backend}_abi.h")
    text = "".join(path.read_text() for path in headers)
    return set(re.findall(r"^PK_API [^(]*?(\w+)\(", text, re.M))


def _require_same(what: str, found: set[str], expected: set[str]) -> None:
    faults = {"lacks": expected - found, "has the stray": found - expected}
    if text := [f"{how} {what} {', '.join(sorted(odd))}" for how, odd in faults.items() if odd]:
        raise ReleaseError(f"the library {', and '.join(text)}")


def _manylinux(subject: _Subject) -> str:
    wheel = subject.wheel
    promised = f"{wheel.variant.manylinux}_{wheel.machine}"
    found = analyze_wheel_abi(
        Libc.GLIBC,
        Architecture(wheel.machine),
        wheel.path,
        frozenset(CANN_LIBRARIES if wheel.variant.backend == "ascend" else ()),
        disable_isa_ext_check=False,
        allow_graft=False,
    )
    if found.overall_policy < found.policies.get_policy_by_name(promised):
        raise ReleaseError(f"it needs {found.overall_policy.name}, expected {promised}")
    return promised


def _rpath(subject: _Subject) -> str:
    dynamic = subject.elf.get_section_by_name(".dynamic")
    assert isinstance(dynamic, DynamicSection)
    for kind in ("rpath", "runpath"):
        for tag in dynamic.iter_tags(f"DT_{kind.upper()}"):
            raise ReleaseError(f"the library has the {kind.upper()} {getattr(tag, kind)}")
    return "none"


def _exports(subject: _Subject) -> str:
    table = subject.elf.get_section_by_name(".dynsym")
    assert isinstance(table, SymbolTableSection)
    exported = {
        symbol.name
        for symbol in table.iter_symbols()
        if symbol["st_shndx"] != "SHN_UNDEF" and symbol["st_info"]["bind"] != "STB_LOCAL"
    }
    _require_same("export", exported, declared_symbols(subject.wheel.variant.backend))
    return f"the {len(exported)} functions of the C ABI"


def _cuda_code(subject: _Subject) -> str:
    cuobjdump = conda_prefix("cuobjdump", "cuda-cuobjdump>=13") / "bin" / "cuobjdump"
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(subject.library)
        listing = run(cuobjdump, "--list-elf", "--list-ptx", file.name)
    kinds = {"cubin": "sm", "ptx": "compute"}
    images = [f"{kinds[k]}_{n}" for n, k in re.findall(r"sm_(\w+)\.(cubin|ptx)$", listing, re.M)]
    promised = subject.wheel.variant.architectures
    _require_same("architecture", set(images), set(promised))
    if len({images.count(name) for name in promised}) != 1:
        raise ReleaseError(f"some source files lack an architecture:\n{listing}")
    return ", ".join(promised)


def _ascend_code(subject: _Subject) -> str:
    # bisheng embeds the device's program, itself an ELF file, in this section.
    code = subject.section(".aicore_binary")
    if _ELF_MAGIC not in code:
        raise ReleaseError("the library holds no device code; was it compiled by bisheng?")
    return f"{len(code) >> 10} KiB for the AI cores"


def _size(subject: _Subject) -> str:
    size, budget = subject.wheel.path.stat().st_size, subject.wheel.variant.most_kib
    if size > budget << 10:
        raise ReleaseError(f"it has {size} bytes, over its budget of {budget} KiB")
    return f"{size >> 10} of {budget} KiB"


def _twine_check(subject: _Subject) -> str:
    run(sys.executable, "-m", "twine", "--no-color", "check", "--strict", subject.wheel.path)
    return "passed"


def _same_bytes(first: Path, second: Path) -> str:
    if sha256(first) != sha256(second):
        with zipfile.ZipFile(first) as a, zipfile.ZipFile(second) as b:
            entries = [{(i.filename, i.CRC, i.date_time) for i in z.infolist()} for z in (a, b)]
        names = sorted({name for name, _, _ in entries[0] ^ entries[1]})
        raise ReleaseError(f"a second build differs in {', '.join(names) or 'its packing'}")
    return "a second build gave the same bytes"


def audit(wheel: Wheel, report: Path, origin: dict[str, Any], rebuilt: Path | None = None) -> None:
    """Write the report, and raise if a check fails. `origin` says what the wheel was built from."""
    subject = _open(wheel)
    checks: dict[str, Callable[[_Subject], str]] = {
        "manylinux": _manylinux,
        "RPATH": _rpath,
        "exports": _exports,
        "size": _size,
        "twine check": _twine_check,
    }
    if wheel.variant.is_plugin:
        checks["device code"] = _cuda_code if wheel.variant.backend == "cuda" else _ascend_code
    if rebuilt:
        checks["reproducible"] = lambda _: _same_bytes(wheel.path, rebuilt)
    results, failures = [], []
    for name, check in checks.items():
        try:
            results.append({"check": name, "passed": True, "detail": check(subject)})
        except ReleaseError as error:
            results.append({"check": name, "passed": False, "detail": str(error)})
            failures.append(f"{name}: {error}")
        print(f"  {name:<14}{results[-1]['detail']}", flush=True)
    # Start-up objects name their older compiler too.
    gcc = re.findall(r"GCC: \([^)]*\) ([\d.]+)", subject.section(".comment").decode())
    newest = max(gcc, key=lambda version: int(version.split(".")[0]), default=None)
    write_report(
        report, "audit", wheel.path, not failures, results, complete=True, gcc=newest, **origin
    )
    if failures:
        raise ReleaseError(f"{wheel.path.name} failed its audit. {'; '.join(failures)}")
