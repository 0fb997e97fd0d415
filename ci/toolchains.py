"""Compilers and tools from conda-forge, installed without conda."""

import argparse
import asyncio
import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import traceback
from functools import cache
from pathlib import Path
from typing import NoReturn

from .logins import exposed_mirror, redacted

_ROOT = Path(__file__).parent.parent


class ToolchainError(OSError):
    """The packages could not be installed."""


def cache_dir() -> Path:
    """Where toolchains are kept, shared by all checkouts."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return base / "prefillkit"


def conda_prefix(name: str, *specs: str, machine: str = "") -> Path:
    """A prefix that holds these conda-forge packages, installed on first use."""
    digest = hashlib.sha256("\n".join(sorted(specs)).encode()).hexdigest()[:12]
    prefix = cache_dir() / "-".join(filter(None, (name, machine, digest)))
    complete = prefix / ".complete"
    if not complete.exists():
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with (prefix.parent / f"{prefix.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                print(f"Installing {' '.join(specs)}", flush=True)
                # What an interrupted install left.
                shutil.rmtree(prefix, ignore_errors=True)
                install(prefix, *specs, machine=machine)
                complete.touch()
    return prefix


def install(prefix: Path, *specs: str, runs_at: Path | None = None, machine: str = "") -> None:
    """Install into `prefix`, which may then be moved to `runs_at`. `machine` may name another."""
    if fault := exposed_mirror():
        raise ToolchainError(fault)
    options = [f"--machine={machine}", *([f"--runs-at={runs_at}"] if runs_at else [])]
    command = [sys.executable, "-m", __name__, *options, "--", str(prefix.absolute()), *specs]
    # A prefix that moves goes into a manylinux image.
    env = os.environ | ({"CONDA_OVERRIDE_GLIBC": "2.28"} if runs_at else {})
    if status := subprocess.run(command, cwd=_ROOT, env=env, check=False).returncode:
        raise ToolchainError(f"installing {' '.join(specs)} ended with {status}; see above")
    # Its records hold each package's address, and so a mirror's password.
    shutil.rmtree(prefix / "conda-meta", ignore_errors=True)


@cache
def pto_include() -> Path:
    """PTO's headers, fetched as the product's build fetches them."""
    headers = cache_dir() / "pto-isa"
    options = [f"-DPTO_INCLUDE={headers}", f"-DPython_EXECUTABLE={sys.executable}"]
    script = _ROOT / "ops/runtime/ascend/pto.cmake"
    subprocess.run([sys.executable, "-m", "cmake", *options, "-P", script], check=True)
    return headers


async def _solve_and_install(
    prefix: Path, specs: list[str], runs_at: Path | None, machine: str
) -> None:
    import rattler

    # conda's own setting for a mirror.
    mirror = os.environ.get("CONDA_CHANNEL_ALIAS")
    channel = f"{mirror.rstrip('/')}/conda-forge" if mirror else "conda-forge"
    subdir = rattler.Subdir(f"linux-{(machine or platform.machine()).removeprefix('x86_')}")
    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(
        [channel], specs, platforms=[subdir, "noarch"], virtual_packages=system
    )
    await rattler.install(
        records, prefix, platform=subdir, show_progress=False, alternative_target_prefix=runs_at
    )


def _main() -> NoReturn:
    """rattler's threads outlive its calls, and crash an interpreter that shuts down under them.
    So it has a process of its own, which ends without a shutdown."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("specs", nargs="+")
    parser.add_argument("--runs-at", type=Path)
    parser.add_argument("--machine", default="", help="as uname names it, if not this one")
    options = parser.parse_args()
    status = 0
    try:
        asyncio.run(_solve_and_install(**vars(options)))
    except BaseException as error:
        message = "".join(traceback.format_exception_only(error))
        print(redacted(message), end="", file=sys.stderr, flush=True)
        status = 1
    os._exit(status)


if __name__ == "__main__":
    _main()
