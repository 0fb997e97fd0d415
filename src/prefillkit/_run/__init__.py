"""`prefillkit run`: a program, with each model that it loads patched.

This process is replaced by the program's, whose PYTHONPATH starts with `site/`. So the program
starts as it would without us, before torch is imported, and the processes that it starts follow.
"""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

#: Read before torch is imported. With OMP_PROC_BIND that pins this thread, and `exec` keeps a pin.
_CPUS = os.sched_getaffinity(0)


def run(program: Sequence[str]) -> NoReturn:
    """`program` is a script, a command or `-m` and a module, and then its arguments."""
    command = _command(*program)
    paths = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
    os.sched_setaffinity(0, _CPUS)
    os.execve(
        command[0], command, os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    )


def _command(first: str = "", *arguments: str) -> list[str]:
    if first == "-m" and arguments:
        return _python(first, *arguments)
    if not first or first.startswith("-"):
        raise ValueError("run expects a script, a command, or -m and a module")
    is_executable = os.sep in first and not first.endswith(".py") and shutil.which(first)
    if (Path(first).is_file() and not is_executable) or Path(first, "__main__.py").is_file():
        return _python(first, *arguments)
    if found := shutil.which(first, path=Path(sys.executable).parent) or shutil.which(first):
        return [found, *arguments]
    raise ValueError(f"{first} is neither a script nor a command")


def _python(*arguments: str) -> list[str]:
    # torchrun starts its ranks with -u.
    is_unbuffered = getattr(sys.stdout, "write_through", False)
    return [sys.executable, *["-u"] * is_unbuffered, *arguments]
