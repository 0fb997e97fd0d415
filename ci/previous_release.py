"""Earlier commits' files, against which the compatibility tests and the regression gate run."""

import shutil
import subprocess
from pathlib import Path

from .build.cuda import CudaBuild
from .variants import variant_named

_ROOT = Path(__file__).parent.parent
#: The commit of the latest release. Move it on once a release is published.
COMMIT = "738da840dab025a5b39e663304d4fa630c51d698"


def source_of(commit: str = COMMIT, repository: Path = _ROOT) -> Path:
    """The commit's files, in a folder under build/previous/ that also keeps their builds."""
    folder = repository / "build" / "previous" / commit[:7] / "source"
    if not folder.exists():
        archive = subprocess.run(["git", "archive", commit], cwd=repository, capture_output=True)
        if archive.returncode:
            raise ValueError(
                f"commit {commit[:7]} is not in this checkout's history. Run: git fetch --unshallow"
            )
        shutil.rmtree(draft := folder.with_suffix(".part"), ignore_errors=True)
        draft.mkdir(parents=True)
        subprocess.run(["tar", "--extract"], input=archive.stdout, cwd=draft, check=True)
        draft.replace(folder)
    return folder


def plugin_build() -> CudaBuild:
    """Of the one of its plugins that is built and run."""
    return CudaBuild.under(source_of().parent, variant_named("cu13"))
