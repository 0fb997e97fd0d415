"""The session that runs the previous release's programs, files and plugin on this checkout."""

import argparse
import hashlib
import shutil
import zipfile
from pathlib import Path

import nox

from ..build.cuda import cuda_builds
from ..environments import BUILD, ROOT, build_wheel, install_project
from ..previous_release import COMMIT, PLUGIN, PreviousRelease, export


def _previous(session: nox.Session, source: Path | None) -> PreviousRelease:
    if source:
        if not (source / "pyproject.toml").is_file():
            session.error(f"--source is {source}, expected a checkout or an unpacked sdist")
        name = hashlib.sha256(bytes(source.resolve())).hexdigest()
        return PreviousRelease(source.resolve(), BUILD / "previous" / f"given-{name[:7]}")
    folder = BUILD / "previous" / COMMIT[:7]
    try:
        export(ROOT, COMMIT, folder / "source")
    except ValueError as error:
        session.error(str(error))
    return PreviousRelease(folder / "source", folder)


def _unpack_core(session: nox.Session, previous: PreviousRelease, wheel: Path | None) -> None:
    folder = previous.folder
    if wheel is None:
        wheel = build_wheel(session, previous.source, folder / "cpu", folder / "wheel")
    shutil.rmtree(previous.site, ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(previous.site)
    shutil.copy(wheel, previous.site)


def _install_plugin(session: nox.Session, previous: PreviousRelease) -> None:
    build = previous.plugin
    staged, env = build.folder / "source", {"CUDACXX": str(build.toolkit / "bin" / "nvcc")}
    with session.chdir(previous.source):
        session.run("python", "-B", "-m", "ci.plugins", PLUGIN, staged)
    wheel = build_wheel(session, staged, build.cmake_tree, build.folder / "wheel", env)
    session.install("--quiet", f"--reinstall-package={build.variant.project}", str(wheel))
    # The emulator's own objects, where the `cuda` session has compiled them already.
    (build.folder / "emulator").mkdir(exist_ok=True)
    for compiled in cuda_builds()[PLUGIN].folder.glob("emulator/*.o"):
        shutil.copy2(compiled, build.folder / "emulator")


@nox.session
def compatibility(session: nox.Session) -> None:
    """Run the previous release's programs, files and plugin here. Other arguments go to pytest."""
    parser = argparse.ArgumentParser(prog="ci/nox -s compatibility --", allow_abbrev=False)
    parser.add_argument("--source", type=Path, metavar="FOLDER", help="in place of git's history")
    parser.add_argument("--wheel", type=Path, help="its core wheel, in place of a build")
    options, pytest_arguments = parser.parse_known_args(session.posargs)
    if options.wheel and not zipfile.is_zipfile(options.wheel):
        session.error(f"--wheel is {options.wheel}, expected a wheel")
    previous = _previous(session, options.source)
    install_project(session, "test")
    _unpack_core(session, previous, options.wheel)
    _install_plugin(session, previous)
    places = (f"--previous-source={previous.source}", f"--previous-builds={previous.folder}")
    # By file, so that the previous release is started once.
    workers = ("-n2", "--dist=loadfile")
    arguments = ("tests/compatibility", *places, *workers, *pytest_arguments)
    session.run("pytest", "-q", *arguments, env={"OMP_NUM_THREADS": "1"})
