"""What is being released: the checkout's version, commit and changelog, and its sdist."""

import os
import re
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

from ..steps import ReleaseError, run
from ..toml import read_toml
from .links import Links

ROOT = Path(__file__).parents[2]
BUILD_REQUIREMENTS = ROOT / "docker" / "requirements.txt"
NO_ADDRESS = (
    "the repository's address is unknown, so the README's links would be dead on the index. "
    "Run in GitHub Actions, or set Source under [project.urls] in pyproject.toml"
)
#: 1980, the earliest time that a zip file holds. It dates the files of a tree without git.
_EARLIEST_EPOCH = 315532800
#: The user's own git settings can hide files, which the sdist would take all the same.
_STATUS = "git -c core.excludesFile=/dev/null status --porcelain --untracked-files=normal"


def _repository(project: dict[str, Any]) -> str | None:
    """The repository's web address: the one in pyproject.toml, or else the workflow's own."""
    server, name = (os.environ.get(f"GITHUB_{key}") for key in ("SERVER_URL", "REPOSITORY"))
    named = {key.lower(): url for key, url in project.get("urls", {}).items()}
    url = named.get("source") or (f"{server}/{name}" if server and name else None)
    if url is None:
        return None
    # It is published, so it must hold no login. The message leaves it out for the same reason.
    if not re.fullmatch(r"https?://[\w.:-]+(/[\w.~-]+)+/?", str(url)):
        raise ReleaseError("the repository's address must have the form https://HOST/OWNER/NAME")
    return str(url).rstrip("/").removesuffix(".git")


@dataclass(frozen=True)
class Source:
    root: Path
    version: str
    #: None outside git, and where the files differ from the commit.
    commit: str | None = None
    tags: tuple[str, ...] = ()
    #: Stands for every time inside a built file.
    epoch: int = _EARLIEST_EPOCH
    repository: str | None = None
    #: The plugins for which the core gets no extra.
    dropped_extras: tuple[str, ...] = ()

    @classmethod
    def read(cls, root: Path = ROOT) -> "Source":
        project = read_toml(root / "pyproject.toml")["project"]
        version, repository = str(Version(project["version"])), _repository(project)
        if not (root / ".git").exists() or not shutil.which("git"):
            return cls(root, version, repository=repository)
        commit, epoch = run("git", "log", "-1", "--format=%H %ct", cwd=root).split()[-2:]
        changed = run(*_STATUS.split(), cwd=root)
        tags = run("git", "tag", "--points-at=HEAD", cwd=root).split()
        return cls(root, version, None if changed else commit, tuple(tags), int(epoch), repository)

    @property
    def tag(self) -> str:
        return f"v{self.version}"

    @property
    def links(self) -> Links | None:
        return Links(self.repository, self.tag) if self.repository else None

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

    def faults(self, tagged: bool = True) -> Iterator[str]:
        """What keeps the checkout from a real index. A dry run comes before the tag."""
        if self.commit is None:
            yield f"the files here are not a git commit's; see `{_STATUS}`"
        if tagged and self.tag not in self.tags:
            yield (
                f"the version is {self.version}, but this commit's tags are "
                f"{', '.join(self.tags) or 'none'}, expected {self.tag}"
            )
        if not self.changes():
            yield f"CHANGELOG.md has no entry under `## {self.version}`"

    def require_releasable(self, tagged: bool = True) -> None:
        if faults := list(self.faults(tagged)):
            raise ReleaseError("\n".join(faults))

    def _pack(self, project: Path, folder: Path) -> Path:
        options = ("--sdist", "--no-isolation", f"--outdir={folder}")
        env = {"SOURCE_DATE_EPOCH": str(self.epoch)}
        run(sys.executable, "-m", "build", *options, project, env=env)
        return folder / self.sdist_name

    def _adapt(self, project: Path) -> None:
        pyproject = project / "pyproject.toml"
        dropped = tuple(f"{name} = [" for name in self.dropped_extras)
        lines = pyproject.read_text("utf-8").splitlines(keepends=True)
        pyproject.write_text("".join(e for e in lines if not e.startswith(dropped)), "utf-8")
        if self.links:
            self.links.write_into(pyproject)

    def build_sdist(self, folder: Path) -> Path:
        """Every wheel is built from it, and so gets its metadata. The checkout is left as it is."""
        folder.mkdir(parents=True, exist_ok=True)
        # Outside the checkout, whose .gitignore would hide the unpacked files.
        with tempfile.TemporaryDirectory() as scratch:
            sdist = self._pack(self.root, Path(scratch))
            if self.links or self.dropped_extras:
                project = unpack_sdist(sdist, Path(scratch))
                (project / "PKG-INFO").unlink()
                self._adapt(project)
                sdist = self._pack(project, Path(scratch))
            draft = Path(shutil.copy(sdist, folder / f"{self.sdist_name}.part"))
        return draft.replace(folder / self.sdist_name)


def unpack_sdist(sdist: Path, folder: Path) -> Path:
    with tarfile.open(sdist) as archive:
        # Our own archive, and Python 3.10.0 has no filters.
        archive.extraction_filter = lambda member, _: member
        archive.extractall(folder)
    return folder / sdist.name.removesuffix(".tar.gz")
