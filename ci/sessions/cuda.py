"""The CUDA session. docs/cuda.md describes what it checks."""

import shutil
from pathlib import Path

import nox

from ..build.cuda import CudaBuild, cuda_builds
from ..build.plugins import stage
from ..environments import ROOT, build_wheel, install_apart, share_environment


def install_plugin(session: nox.Session, build: CudaBuild, root: Path, chips: str) -> None:
    """Machine code for all chips takes more than twice as long to build and to read."""
    env = {
        "CUDACXX": str(build.toolkit / "bin" / "nvcc"),
        "CMAKE_ARGS": f"-DPREFILLKIT_CUDA_ARCHITECTURES={chips}",
    }
    source = stage(build.variant, root, build.folder / "source")
    wheel = build_wheel(session, source, build.library.parent, build.folder / "wheel", env)
    install_apart(session, wheel, build.folder / "site")


@nox.session
def cuda(session: nox.Session) -> None:
    """Check the CUDA plugins without a GPU. Arguments name variants, or else go to pytest.

    With --nightly, it builds machine code for every chip, and runs the slow tests too.
    """
    builds = cuda_builds()
    names = [argument for argument in session.posargs if argument in builds]
    pytest_arguments = [argument for argument in session.posargs if argument not in builds]
    if not shutil.which("g++"):
        session.error("nvcc and the emulator need g++ 12 or later. Run: apt-get install g++")
    share_environment(session)
    for name in names or builds:
        install_plugin(
            session, builds[name], ROOT, "all" if "--nightly" in session.posargs else "90"
        )
        session.run("python", "-m", "ci.gates.cuda.speed", name)
        nightly = [argument for argument in session.posargs if argument == "--nightly"]
        session.run("python", "-m", "ci.gates.cuda.triton", name, *nightly)
        tests = ("tests/cuda", f"--variant={name}", "-n2", *pytest_arguments)
        session.run("pytest", *tests, env={"OMP_NUM_THREADS": "1"})
