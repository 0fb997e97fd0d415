"""A fresh environment outside the checkout, where a wheel is checked as users will get it."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..build.source import ROOT
from ..steps import ReleaseError, run
from ..toolchains import conda_prefix
from ..variants import Machine

_COPIED = ("ci", "examples")
_TOML = "tomli; python_version < '3.11'"
#: Without bytecode, each start of a gate would compile torch again.
_UNSET = ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "PREFILLKIT_CPU_ISA", "PREFILLKIT_DEBUG")
#: An old processor of each machine, by qemu's name. On an Armv8.0 one, torch 2.10 does not load.
_QEMU_CPUS = {"aarch64": "neoverse-n1", "x86_64": "Nehalem"}
_NEOVERSE_N1 = (
    "processor\t: {}\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
    "CPU variant\t: 0x4\nCPU part\t: 0xd0c\nCPU revision\t: 1\n\n"
)


@dataclass(frozen=True)
class CleanRoom:
    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "venv" / "bin" / "python"

    def install(self, *requirements: str | Path) -> None:
        # uv links torch from its cache, so it is downloaded once.
        run("uv", "pip", "install", *self._destination(), *requirements, cwd=self.folder)

    def run(self, *arguments: str | Path, show: bool = True, timed: bool = False) -> str:
        """Run the room's Python, with nothing of the checkout or the caller's settings in reach."""
        env: dict[str, str | None] = dict.fromkeys(_UNSET)
        # Its only index is on loopback, and pip's configuration could name another.
        env |= {"PIP_CONFIG_FILE": os.devnull, "no_proxy": "*"}
        # On a busy machine, threads that spin take the cores from the ones that they wait for. A
        # short spin still bridges the gap between two calls, so it does not change their times.
        env["GOMP_SPINCOUNT"] = "10000" if timed else "0"
        return run(*self._interpreter(), *arguments, env=env, cwd=self.folder, show=show)

    def _destination(self) -> list[str | Path]:
        return ["--python", self.python]

    def _interpreter(self) -> list[str | Path]:
        return [self.python]


@dataclass(frozen=True)
class QemuRoom(CleanRoom):
    """Another machine's Python, torch and glibc, run by qemu."""

    machine: Machine
    version: str
    prefix: Path

    @property
    def emulator(self) -> str:
        version = run(self._qemu, "--version").split()[2]
        return f"{self._qemu} {version} as {_QEMU_CPUS[self.machine.name]}"

    @property
    def _qemu(self) -> str:
        return f"qemu-{self.machine.name}"

    def _destination(self) -> list[str | Path]:
        return [
            f"--python={sys.executable}",
            f"--python-version={self.version}",
            f"--python-platform={self.machine.name}-manylinux_2_28",
            f"--target={self.folder / 'site'}",
        ]

    def _interpreter(self) -> list[str | Path]:
        return [
            *(self._qemu, "-cpu", _QEMU_CPUS[self.machine.name]),
            *("-L", self.folder / "root"),
            *("-E", f"LD_LIBRARY_PATH={self.prefix / 'lib'}"),
            *("-E", f"PYTHONPATH={self.folder / 'site'}"),
            *(self.prefix / "bin" / "python", "-s"),
        ]


@contextmanager
def _folder_with_gates() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="prefillkit-") as name:
        for folder in _COPIED:
            shutil.copytree(ROOT / folder, Path(name) / folder)
        yield Path(name)


@contextmanager
def clean_room(python: Path = Path(sys.executable)) -> Iterator[CleanRoom]:
    """An empty environment with pip, beside copies of the gates and the examples."""
    with _folder_with_gates() as folder:
        room = CleanRoom(folder)
        run("uv", "venv", "--python", python, room.folder / "venv")
        room.install("pip", _TOML)
        yield room


def _lay_out_root(root: Path, sysroot: Path, machine: Machine) -> None:
    """The files that qemu shows in place of this machine's."""
    (root / "proc").mkdir(parents=True)
    for folder in sysroot.iterdir():
        (root / folder.name).symlink_to(folder)
    # Debian 12's qemu shows the host's processors, on which torch 2.16 crashes.
    if machine.name == "aarch64":
        processors = map(_NEOVERSE_N1.format, range(os.cpu_count() or 1))
        (root / "proc" / "cpuinfo").write_text("".join(processors))


@contextmanager
def qemu_room(machine: Machine, version: str) -> Iterator[QemuRoom]:
    """The same for another machine, with this version of Python."""
    if not shutil.which(f"qemu-{machine.name}"):
        raise ReleaseError(
            f"qemu-{machine.name} is missing; on Debian or Ubuntu, install qemu-user"
        )
    system = (f"python={version}", "libstdcxx", machine.sysroot)
    prefix = conda_prefix("python", *system, machine=machine.name)
    with _folder_with_gates() as folder:
        _lay_out_root(folder / "root", prefix / machine.triple / "sysroot", machine)
        room = QemuRoom(folder, machine, version, prefix)
        room.install(_TOML)
        yield room
