"""What is being released: the checkout's version, commit and changelog, and its sdist."""

import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from ..toml import read_toml
from .steps import ReleaseError, run

ROOT = Path(__file__).parents[2]
BUILD_REQUIREMENTS = ROOT / "docker" / "requirements.txt"
#: 1980, the earliest time that a zip file holds. It dates the files of a tree without git.
_EARLIEST_EPOCH = 315532800
#: The user's own git settings can hide files, which the sdist would take all the same.
_STATUS = "git -c core.excludesFile=/dev/null status --porcelain --untracked-files=normal"


@dataclass(frozen=True)
class Source:
    root: Path
    version: str
    #: None outside git, and where the files differ from the commit.
    commit: str | None = None
    tags: tuple[str, ...] = ()
    #: Stands for every time inside a built file.
    epoch: int = _EARLIEST_EPOCH

    @classmethod
    def read(cls, root: Path = ROOT) -> "Source":
        version = str(Version(read_toml(root / "pyproject.toml")["project"]["version"]))
        if not (root / ".git").exists() or not shutil.which("git"):
            return cls(root, version)
        commit, epoch = run("git", "log", "-1", "--format=%H %ct", cwd=root).split()[-2:]
        changed = run(*_STATUS.split(), cwd=root)
        tags = run("git", "tag", "--points-at=HEAD", cwd=root).split()
        return cls(root, version, None if changed else commit, tuple(tags), int(epoch))

    @property
    def sdist_name(self) -> str:
        return f"prefillkit-{self.version}.tar.gz"

    def changes(self) -> str:
        """The text under this version's heading in CHANGELOG.md, if there is one."""
        path = self.root / "CHANGELOG.md"
        text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
        heading = rf"^## \[?v?{re.escape(self.version)}\]?(?:[ \t(][^\n]*)?$"
        entry = re.search(heading + r"(.*?)(?=^## |\Z)", text, re.M | re.S)
        return entry[1].strip() if entry else ""

    def require_releasable(self) -> None:
        """What a real index asks of the checkout."""
        if self.commit is None:
            raise ReleaseError(f"the files here are not a git commit's; see `{_STATUS}`")
        if f"v{self.version}" not in self.tags:
            raise ReleaseError(
                f"the version is {self.version}, but this commit's tags are "
                f"{', '.join(self.tags) or 'none'}, expected v{self.version}"
            )
        if not self.changes():
            raise ReleaseError(f"CHANGELOG.md has no entry under `## {self.version}`")

    def build_sdist(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            options = ("--sdist", "--no-isolation", f"--outdir={scratch}")
            env = {"SOURCE_DATE_EPOCH": str(self.epoch)}
            run(sys.executable, "-m", "build", *options, self.root, env=env)
            return (Path(scratch) / self.sdist_name).replace(folder / self.sdist_name)
