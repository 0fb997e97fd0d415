"""The release sessions. ci/release/ does the work, and docs/releasing.md describes it."""

import re

import nox

from ..environments import LOCKS, install_locked
from ..variants import all_variants

#: The sessions that `python -m ci.release` runs.
_SESSIONS = {
    "release": "Build, gate and publish the core to a local index; with `-- --all`, every wheel.",
    "wheels": "Build and audit manylinux wheels under dist/: those named, or all that can be.",
    "gate": "Run the gates on the wheels under dist/.",
    "publish": "Publish the gated wheels under dist/, to a local index unless another is named.",
    "preflight": "Check, before any build, that `publish` would take the checkout and arguments.",
    "verify": "Install the release under dist/ from the index that it went to, and run it.",
    "announce": "Make or finish the GitHub release of the files under dist/. Needs gh.",
    "history": "Download the speed of earlier GitHub releases, for the report's plots. Needs gh.",
    "cann_rehearsal": "Build, audit, gate, publish and install a CANN wheel, with a fake of CANN.",
}

for name, description in _SESSIONS.items():

    def run(session: nox.Session, name: str = name) -> None:
        # Before anything runs, because nox logs each command.
        if any(re.search(r"://[^/]*@|://.*\?", argument) for argument in session.posargs):
            session.error("a URL must hold no credentials or query; set TWINE_PASSWORD instead")
        install_locked(session)
        session.run("python", "-m", "ci.release", name, *session.posargs)

    run.__doc__ = description
    nox.session(name=name)(run)


@nox.session(venv_backend="none")
def aarch64_wheel(session: nox.Session) -> None:
    """Cross-build and audit the aarch64 core wheel, and gate it under qemu."""
    for stage in ("wheels", "gate"):
        session.notify(stage, ["cpu", "--machine=aarch64"])


@nox.session(venv_backend="none")
def cann(session: nox.Session) -> None:
    """Build CANN wheels in Huawei's images, load them and run a few cases on CANN's simulator."""
    known = [name for name, variant in all_variants().items() if variant.backend == "ascend"]
    if not set(session.posargs) <= set(known):
        session.error(f"after --, name some of {', '.join(known)}")
    names = session.posargs or known
    session.notify("wheels", ["cpu", *names])
    session.notify("gate", [*names, "--simulator"])


@nox.session
def lock(session: nox.Session) -> None:
    """Lock the build and release tools with hashes. Arguments, such as --upgrade, go to uv."""
    for path in LOCKS:
        # Dependabot reads these options back from the lock's first lines.
        options = ("--universal", "--python-version=3.10", "--generate-hashes")
        files = (path.with_suffix(".in").name, f"--output-file={path.name}")
        with session.chdir(path.parent):
            session.run("uv", "pip", "compile", *options, *files, *session.posargs, silent=True)
