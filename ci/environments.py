"""Filling a nox session's environment."""

import fcntl
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

import nox
from nox.virtualenv import VirtualEnv

ROOT = Path(__file__).parent.parent
#: Build trees, kept between runs so that only changed files compile.
BUILD = ROOT / "build"
#: The build tools come last, so that theirs is the version of any package that is in both.
_RELEASE_LOCKS = (ROOT / "ci/release/requirements.txt", ROOT / "docker/requirements.txt")
#: Each is made from the .in file beside it.
LOCKS = (ROOT / "ci/requirements.txt", *_RELEASE_LOCKS)


def _group(name: str) -> str:
    return f"--group={ROOT / 'pyproject.toml'}:{name}"


def install_groups(session: nox.Session, *groups: str) -> None:
    """Install dependency groups of pyproject.toml."""
    session.install("--quiet", *map(_group, groups))


def install_locked(session: nox.Session) -> None:
    """Install the tools that make and publish a release, each checked against its hash."""
    for lock in _RELEASE_LOCKS:
        session.install("--quiet", "--require-hashes", f"--requirement={lock}")


def build_wheel(
    session: nox.Session,
    source: Path,
    tree: Path,
    wheels: Path,
    env: Mapping[str, str] | None = None,
) -> Path:
    # A build tree is tied to the tools that made it. Sessions share both, so kernels compile once.
    tools = BUILD / "tools"
    python = f"--python={tools / 'bin' / 'python'}"
    if not (tools / "bin" / "python").exists():
        session.run("uv", "venv", "--quiet", "--clear", f"--python={session.bin}/python", tools)
    session.run("uv", "pip", "install", "--quiet", python, _group("build"))
    shutil.rmtree(wheels, ignore_errors=True)
    options = ("--no-build-isolation", f"-Cbuild-dir={tree}", f"--out-dir={wheels}")
    session.run("uv", "build", "--wheel", python, *options, source, silent=True, env=env)
    return next(wheels.glob("*.whl"))


def install_project(session: nox.Session, *groups: str) -> None:
    """Build and install the checkout as users get it, with these dependency groups."""
    BUILD.mkdir(exist_ok=True)
    # `.ci/run` has two sessions going at once, and neither may change files under the other.
    with (BUILD / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        install_groups(session, "build", *groups)
        wheel = build_wheel(session, ROOT, BUILD / "cpu", BUILD / "wheel")
        with zipfile.ZipFile(wheel) as archive:
            contents = repr([(each.filename, each.CRC) for each in archive.infolist()])
        installed = Path(session.bin).with_name("installed-wheel")
        if not installed.exists() or installed.read_text() != contents:
            installed.unlink(missing_ok=True)
            session.install("--quiet", "--reinstall-package=prefillkit", str(wheel))
            installed.write_text(contents)


def share_environment(session: nox.Session) -> None:
    """Move to the one environment of the everyday checks, so that torch is linked and compiled to
    bytecode once. nox has no setting for that."""
    venv = session.virtualenv
    assert isinstance(venv, VirtualEnv)
    own, venv.location = venv.location, str(Path(venv.location).with_name("shared"))
    venv.env |= {name: venv.location for name, value in venv.env.items() if value == own}
    with Path(f"{venv.location}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not Path(session.bin, "python").exists():
            session.run("uv", "venv", "--quiet", "--clear", f"--python={own}", venv.location)
    install_project(session, "test", "lint")


def install_apart(session: nox.Session, wheel: Path, site: Path) -> None:
    """For this session alone, and ahead of what the shared environment has."""
    shutil.rmtree(site, ignore_errors=True)
    session.install("--quiet", "--no-deps", f"--target={site}", str(wheel))
    session.env["PYTHONPATH"] = str(site)
