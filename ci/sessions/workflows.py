"""The session that runs the GitHub workflows on this machine. docs/releasing.md describes it."""

import nox

from ..environments import install_locked
from ..toolchains import conda_prefix

#: act dials an outside address when it starts, so it gets a network with nothing but loopback.
_ISOLATED = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"')


@nox.session
def workflows(session: nox.Session) -> None:
    """Run the workflows in act, with fakes of builds and gates. Arguments go to pytest."""
    install_locked(session)
    session.install("--quiet", "hypothesis", "nox", "pytest")
    act = conda_prefix("act", "act=0.2.87") / "bin" / "act"
    tests = ("pytest", "tests/workflows", *session.posargs)
    session.run(*_ISOLATED, "sh", *tests, env={"ACT": str(act)}, external=True)
