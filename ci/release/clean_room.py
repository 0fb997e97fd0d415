"""A fresh environment outside the checkout, where a wheel is checked as users will get it."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .source import ROOT
from .steps import run

_COPIED = ("ci", "examples")
#: Without bytecode, each start of a gate would compile torch again.
_UNSET = ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "PREFILLKIT_CPU_ISA", "PREFILLKIT_DEBUG")


@dataclass(frozen=True)
class CleanRoom:
    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "venv" / "bin" / "python"

    def install(self, *requirements: str | Path) -> None:
        # uv links torch from its cache, so it is downloaded once.
        run("uv", "pip", "install", "--python", self.python, *requirements, cwd=self.folder)

    def run(self, *arguments: str | Path, show: bool = True, timed: bool = False) -> str:
        """Run the room's Python, with nothing of the checkout or the caller's settings in reach."""
        env: dict[str, str | None] = dict.fromkeys(_UNSET)
        # Its only index is on loopback, and pip's configuration could name another.
        env |= {"PIP_CONFIG_FILE": os.devnull, "no_proxy": "*"}
        # On a busy machine, threads that spin take the cores from the ones that they wait for. A
        # short spin still bridges the gap between two calls, so it does not change their times.
        env["GOMP_SPINCOUNT"] = "10000" if timed else "0"
        return run(self.python, *arguments, env=env, cwd=self.folder, show=show)


@contextmanager
def clean_room(python: Path = Path(sys.executable)) -> Iterator[CleanRoom]:
    """An empty environment with pip, beside copies of the gates and the examples."""
    with tempfile.TemporaryDirectory(prefix="prefillkit-") as name:
        room = CleanRoom(Path(name))
        for folder in _COPIED:
            shutil.copytree(ROOT / folder, room.folder / folder)
        run("uv", "venv", "--python", python, room.folder / "venv")
        room.install("pip", "tomli; python_version < '3.11'")
        yield room
