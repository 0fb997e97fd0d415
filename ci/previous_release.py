"""The previous release's source and builds, against which `ci/nox -s compatibility` tests."""

import io
import shutil
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

from .build.cuda import CudaBuild, cuda_builds

#: The commit of the latest release. Move it on once a release is published.
COMMIT = "367046ec429e2686408e87f887358084e30d7edf"
#: The one of its plugins that is built and run.
PLUGIN = "cu13"


def export(repository: Path, commit: str, folder: Path) -> None:
    """Put the commit's files in `folder`, unless an earlier call has."""
    if folder.exists():
        return
    archive = subprocess.run(["git", "archive", commit], cwd=repository, capture_output=True)
    if archive.returncode:
        raise ValueError(
            f"the previous release, commit {commit[:7]}, is not in this checkout's history. "
            "Run: git fetch --unshallow, or give its files with --source FOLDER"
        )
    draft = folder.with_name(f"{folder.name}.part")
    shutil.rmtree(draft, ignore_errors=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        # Our own archive, and Python 3.10.0 has no filters.
        files.extraction_filter = lambda member, _: member
        files.extractall(draft)
    draft.replace(folder)


@dataclass(frozen=True)
class _PluginBuild(CudaBuild):
    home: Path

    @property
    def folder(self) -> Path:
        return self.home


@dataclass(frozen=True)
class PreviousRelease:
    source: Path
    #: Where its builds are kept.
    folder: Path

    @property
    def site(self) -> Path:
        """Its core wheel, unpacked."""
        return self.folder / "site"

    @property
    def plugin(self) -> CudaBuild:
        return _PluginBuild(cuda_builds()[PLUGIN].variant, self.folder / PLUGIN)
