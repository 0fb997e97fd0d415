"""The wheels that this machine cannot run by itself. docs/wheels.md describes these sessions."""

import nox

from ..environments import install_locked
from ..variants import all_variants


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
def cann_rehearsal(session: nox.Session) -> None:
    """Build, audit, gate, publish and install a CANN wheel, with a fake of CANN."""
    install_locked(session)
    session.run("python", "-m", "ci.release.cann_rehearsal")
