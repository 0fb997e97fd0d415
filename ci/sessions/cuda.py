"""The CUDA session. docs/cuda.md describes what it checks."""

import shutil

import nox

from ..build.cuda import CudaBuild, cuda_builds
from ..build.plugins import stage
from ..environments import ROOT, install_project

#: Machine code for all chips takes more than twice as long to build and to read.
_QUICK_ARCHITECTURES = "90"


def _install_plugin(session: nox.Session, build: CudaBuild) -> None:
    name = build.variant.name
    architectures = "all" if "--nightly" in session.posargs else _QUICK_ARCHITECTURES
    session.install(
        "--quiet",
        f"--reinstall-package=prefillkit-{name}",
        "--no-build-isolation",
        f"--config-setting=build-dir={build.cmake_tree}",
        f"--config-setting=cmake.define.PREFILLKIT_CUDA_ARCHITECTURES={architectures}",
        str(stage(build.variant, ROOT, build.folder / "source")),
        env={"CUDACXX": str(build.toolkit / "bin" / "nvcc")},
    )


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
    install_project(session, "test")
    for name in names or builds:
        _install_plugin(session, builds[name])
        session.run("python", "-m", "ci.gates.cuda.speed", name)
        session.run(
            "pytest",
            "tests/cuda",
            f"--variant={name}",
            "-n",
            "auto",
            "--maxprocesses=4",
            *pytest_arguments,
            env={"OMP_NUM_THREADS": "1"},
        )
