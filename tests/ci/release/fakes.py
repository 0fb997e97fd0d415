"""Tiny wheels and reports, with which the release code is tested in seconds."""

import io
import subprocess
import tarfile
import tempfile
import zipfile
from functools import cache
from pathlib import Path

from ci.build.wheel import Wheel
from ci.gates.evidence import HARDWARE_GATES
from ci.gates.libraries import promised_libraries
from ci.gates.report import sha256, write_report
from ci.variants import this_machine, variant_named

VERSION = "0.2.0"


@cache
def library(backend="cpu", extra="", flags=("-nostdlib",), without="", name=None):
    """A library that exports the C ABI's names, or the library `name`'s, and does nothing."""
    results = {"pk_abi_version": "3", "pk_backend_name": f'(long)"{backend}"'}
    names = sorted(promised_libraries(backend)[name or f"libprefillkit_{backend}.so"] - {without})
    text = "".join(f"long {each}(void) {{ return {results.get(each, 0)}; }}\n" for each in names)
    with tempfile.TemporaryDirectory() as folder:
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/lib.so", *flags]
        subprocess.run(command, input=text + extra, text=True, check=True)
        return Path(folder, "lib.so").read_bytes()


def make_wheel(folder, name="cpu", version=VERSION, files=None, headers="", machine=None):
    variant = variant_named(name)
    wheel = Wheel.named(folder, variant, version, machine or this_machine().name)
    package = variant.project.replace("-", "_")
    if files is None:
        files = {f"{package}/libprefillkit_{variant.backend}.so": library(variant.backend)}
    info = f"{package}-{version}.dist-info"
    tag = wheel.path.stem.split("-", 2)[2]
    files = {
        f"{package}/__init__.py": "",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {variant.project}\nVersion: {version}\n"
        f"Description-Content-Type: text/markdown\n{headers}\nA fake.\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
    } | files
    if variant.is_plugin:
        files[f"{info}/entry_points.txt"] = f"[prefillkit.plugins]\n{name} = {package}\n"
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel.path, "w") as archive:
        for path, content in files.items():
            archive.writestr(zipfile.ZipInfo(path), content)
    return wheel


def make_sdist(folder, pyproject=""):
    path = folder / f"prefillkit-{VERSION}.tar.gz"
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "PKG-INFO": f"Metadata-Version: 2.1\nName: prefillkit\nVersion: {VERSION}\n",
        "pyproject.toml": pyproject,
    }
    with tarfile.open(path, "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"prefillkit-{VERSION}/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return path


_CHECK = {"check": "a check", "passed": True, "detail": "<b>as text</b>"}
_CASE = {"case": "c", "operator": "o", "target": "t", "status": "passed", "share_of_tolerance": 0.5}
_TIME = {"workload": "conv/a", "milliseconds": 1, "speedup": 9, "share_of_limit": 0.5, "floor": 0.1}


def report(wheel, gate, passed=True, results=None, **about):
    backend = wheel.variant.backend
    usual = {
        "accuracy": [_CASE],
        "emulated": [_CASE],
        "speed": [_TIME | {"target": backend}],
        "regression": [],
    }
    facts = {"evidence": {backend: "hardware"}}
    facts |= {"previous": None, "same_results": "not applicable"} | about
    results = results or usual.get(gate, [_CHECK])
    write_report(wheel.report(gate), gate.split("-")[0], wheel.path, passed, results, **facts)


def pass_gates(wheel, sdist, commit, hardware=False):
    report(wheel, "audit", sdist_sha256=sha256(sdist), commit=commit, builder="host", gcc="13.4.0")
    if wheel.variant.backend != "ascend":
        report(wheel, "install-oldest")
        report(wheel, "install-newest")
    if hardware or not wheel.variant.is_plugin:
        for gate in HARDWARE_GATES:
            report(wheel, gate)
    elif wheel.variant.backend == "cuda":
        report(wheel, "emulated")
