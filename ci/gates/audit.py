"""What must hold of a wheel's files, checked without running them."""

import re
import sys
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from auditwheel.architecture import Architecture
from auditwheel.libc import Libc
from auditwheel.wheel_abi import analyze_wheel_abi
from elftools.elf.dynamic import DynamicSection

from ..build.builders import CANN_LIBRARIES
from ..build.wheel import Wheel
from ..steps import ReleaseError, run
from ..toolchains import conda_prefix
from .libraries import ELF_MAGIC, Library, libraries_of
from .report import run_checks, sha256, write_report

#: The names that belong to libstdc++ and libgcc: exceptions, new and delete, and namespace std.
_CXX_RUNTIME = re.compile(
    r"__cxa_|__gxx_|_Unwind_|_Z(n[wa]|d[la])|_Z(T[A-Z])?N?K?(S[tabsiod]|10__cxxabiv1|9__gnu_cxx)"
)
#: For each plugin's backend, its vendor's licence and words from the body of that text.
_LICENCES = {
    "cuda": ("LICENSE-NVIDIA-CUDA", b"NVIDIA"),
    "ascend": ("LICENSE-CANN-PTO", b"END OF THE TERMS AND CONDITIONS"),
}


@dataclass(frozen=True)
class _Subject:
    wheel: Wheel
    libraries: Sequence[Library]


def _require_same(library: Library, what: str, found: set[str], expected: set[str]) -> None:
    faults = {"lacks": expected - found, "has the stray": found - expected}
    if text := [f"{how} {what} {', '.join(sorted(odd))}" for how, odd in faults.items() if odd]:
        raise ReleaseError(f"{library.name} {', and '.join(text)}")


def _manylinux(subject: _Subject) -> str:
    wheel = subject.wheel
    promised = f"{wheel.variant.manylinux}_{wheel.machine}"
    for library in subject.libraries:
        if (code := library.elf["e_machine"].removeprefix("EM_").lower()) != wheel.machine:
            raise ReleaseError(f"{library.name} is for {code}, expected {wheel.machine}")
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
    for library in subject.libraries:
        dynamic = library.elf.get_section_by_name(".dynamic")
        assert isinstance(dynamic, DynamicSection)
        for kind in ("rpath", "runpath"):
            for tag in dynamic.iter_tags(f"DT_{kind.upper()}"):
                raise ReleaseError(f"{library.name} has the {kind.upper()} {getattr(tag, kind)}")
    return "none"


def _exports(subject: _Subject) -> str:
    for library in subject.libraries:
        _require_same(library, "export", library.exports(), library.declared)
    return f"the {sum(len(each.declared) for each in subject.libraries)} functions of the headers"


def _imports(subject: _Subject) -> str:
    """auditwheel judges a symbol by its version, so it passes one that the linker never found."""
    for library in subject.libraries:
        loose = sorted(library.unversioned_imports())
        if subject.wheel.variant.backend == "ascend":
            # CANN's own have no versions either.
            loose = [name for name in loose if _CXX_RUNTIME.match(name)]
        if loose:
            raise ReleaseError(f"{library.name} was linked without {', '.join(loose)}")
    return "none left unresolved"


def _cuda_code(subject: _Subject) -> str:
    (library,) = subject.libraries
    cuobjdump = conda_prefix("cuobjdump", "cuda-cuobjdump>=13") / "bin" / "cuobjdump"
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(library.content)
        listing = run(cuobjdump, "--list-elf", "--list-ptx", file.name)
    kinds = {"cubin": "sm", "ptx": "compute"}
    images = [f"{kinds[k]}_{n}" for n, k in re.findall(r"sm_(\w+)\.(cubin|ptx)$", listing, re.M)]
    promised = subject.wheel.variant.architectures
    _require_same(library, "architecture", set(images), set(promised))
    if len({images.count(name) for name in promised}) != 1:
        raise ReleaseError(f"some source files lack an architecture:\n{listing}")
    return ", ".join(promised)


def _ascend_code(subject: _Subject) -> str:
    for library in subject.libraries:
        # bisheng embeds the device's program, itself an ELF file, in this section.
        code = library.section(".aicore_binary")
        if ELF_MAGIC not in code:
            raise ReleaseError(f"{library.name} holds no device code; was it compiled by bisheng?")
    if subject.wheel.is_from_fake():
        return "FROM A FAKE bisheng: it cannot run on an NPU, and no real index gets it"
    return f"{len(code) >> 10} KiB for the AI cores"


def _licence(subject: _Subject) -> str:
    name, words = _LICENCES[subject.wheel.variant.backend]
    with zipfile.ZipFile(subject.wheel.path) as archive:
        paths = (path for path in archive.namelist() if path.endswith(f"-info/licenses/{name}"))
        if not any(words in archive.read(path) for path in paths):
            raise ReleaseError(f"it lacks the full text of {name}")
    return name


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
    subject = _Subject(wheel, libraries_of(wheel))
    checks: dict[str, Callable[[_Subject], str]] = {
        "manylinux": _manylinux,
        "RPATH": _rpath,
        "exports": _exports,
        "imports": _imports,
        "size": _size,
        "twine check": _twine_check,
    }
    if wheel.variant.is_plugin:
        checks["device code"] = _cuda_code if wheel.variant.backend == "cuda" else _ascend_code
        checks["licence"] = _licence
    if rebuilt:
        checks["reproducible"] = lambda _: _same_bytes(wheel.path, rebuilt)
    bound = {name: partial(check, subject) for name, check in checks.items()}
    passed, results, _ = run_checks(bound, ReleaseError)
    # Start-up objects name their older compiler too.
    comments = b"".join(library.section(".comment") for library in subject.libraries)
    gcc = re.findall(r"GCC: \([^)]*\) ([\d.]+)", comments.decode())
    newest = max(gcc, key=lambda version: int(version.split(".")[0]), default=None)
    write_report(report, "audit", wheel.path, passed, results, gcc=newest, **origin)
    if failures := [f"{each['check']}: {each['detail']}" for each in results if not each["passed"]]:
        raise ReleaseError(f"{wheel.path.name} failed its audit. {'; '.join(failures)}")
