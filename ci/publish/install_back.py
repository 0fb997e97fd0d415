"""Installing a release as a user would, from the embedded index or from a real one."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

from ..build.wheel import Wheel
from ..gates.clean_room import CleanRoom, clean_room
from ..gates.report import sha256
from ..steps import ReleaseError, stage
from .index import Index
from .local_index import local_index
from .upload import upload

#: An index behind caches lists a new file only after a while.
_WAIT_SECONDS = 600
_POLL_SECONDS = 15


def pip_install(room: CleanRoom, index: Index, *arguments: str) -> dict[str, str]:
    """Install from this index alone. Returns the SHA-256 of each file that pip took, by name."""
    report = room.folder / "pip-report.json"
    only_this_index = ("--isolated", "--no-cache-dir", f"--index-url={index.simple_url}")
    quietly = ("--disable-pip-version-check", "--progress-bar=off", f"--report={report}")
    room.run("-m", "pip", "install", *only_this_index, *quietly, *arguments, show=False)
    downloads = [each["download_info"] for each in json.loads(report.read_bytes())["install"]]
    return {Path(each["url"]).name: each["archive_info"]["hashes"]["sha256"] for each in downloads}


def install_back(room: CleanRoom, index: Index, wheels: Sequence[Wheel]) -> None:
    """Expect pip to bring these very files, and the quickstart to run on them.

    pip is given no other index, so `room` must already have torch.
    """
    plugins = [wheel.variant for wheel in wheels if wheel.variant.is_plugin]
    extras = f"[{','.join(variant.name for variant in plugins)}]" if plugins else ""
    projects = [wheel.variant.project for wheel in wheels]
    room.run("-m", "pip", "uninstall", "--yes", *projects, show=False)
    # An extra takes the newest final plugin, which need not be this release's.
    versions = room.folder / "versions.txt"
    versions.write_text("".join(f"{project}=={wheels[0].version}\n" for project in projects))
    print(f'  pip install "prefillkit{extras}"', flush=True)
    taken = pip_install(room, index, f"--constraint={versions}", f"prefillkit{extras}")
    if taken != (expected := {wheel.path.name: sha256(wheel.path) for wheel in wheels}):
        raise ReleaseError(f"pip installed {taken}, expected {expected}")
    findings = room.run("-m", "prefillkit", "doctor", show=False)
    print(findings, end="", flush=True)
    for variant in plugins:
        if variant.project not in findings:
            raise ReleaseError(f"`prefillkit doctor` does not find {variant.project}")
    room.run("examples/quickstart.py")


def rehearse(room: CleanRoom, files: Sequence[Path], installed: Sequence[Wheel]) -> None:
    """Upload `files`, and expect pip to bring back `installed`."""
    with (
        stage("Publish to the embedded index, and install from it"),
        local_index(room.folder / "index") as index,
    ):
        upload(files, index)
        install_back(room, index, installed)


def _wait_for(files: Sequence[Path], index: Index) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while missing := ", ".join(path.name for path in index.missing(files)):
        if time.monotonic() > deadline:
            raise ReleaseError(f"after {_WAIT_SECONDS} s, {index.simple_url} still lacks {missing}")
        print(f"  waiting for {missing}", flush=True)
        time.sleep(_POLL_SECONDS)


def verify(files: Sequence[Path], installed: Sequence[Wheel], index: Index) -> None:
    """The index must list `files`, and pip must bring `installed`, of which the core is first."""
    with stage(f"Install from {index.simple_url}"):
        _wait_for(files, index)
        with clean_room() as room:
            # The dependencies come from the usual index: on a test index, anyone owns their names.
            room.install(installed[0].path)
            install_back(room, index, installed)
            for wheel in installed:
                room.run("-m", "ci.gates.install", f"--wheel={wheel.path}")
