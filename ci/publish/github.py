"""The repository's releases on GitHub, through `gh`."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.version import Version

from ..build.source import Source
from ..gates.report import sha256
from ..steps import ReleaseError, run, warn
from .history import FOLDER, SPEED_FILE

#: Each costs two requests, and a plot of more could not be read.
_RELEASES_PLOTTED = 20


def _gh(*arguments: str | Path) -> str:
    # Its notices would be mixed into its JSON.
    return run("gh", "release", *arguments, env={"GH_NO_UPDATE_NOTIFIER": "1", "GH_DEBUG": None})


def _tags(*options: str) -> list[str]:
    return [each["tagName"] for each in json.loads(_gh("list", "--json=tagName", *options))]


def _view(tag: str) -> dict[str, Any]:
    release: dict[str, Any] = json.loads(_gh("view", "--json=assets,isImmutable", "--", tag))
    return release


def announce(source: Source, files: Sequence[Path], notes: Path) -> None:
    """Make the release, or finish one that an earlier run began. It is a draft until it is whole,
    because a published release can be immutable."""
    if absent := [path for path in (*files, notes) if not path.is_file()]:
        raise ReleaseError(f"{absent[0]} is missing. Run: ci/nox -s publish")
    tag = source.tag
    # `view` fails alike for a missing release and for a lost connection.
    if tag not in _tags("--limit=1000"):
        _gh("create", tag, "--draft", "--verify-tag", f"--title={tag}", f"--notes-file={notes}")
    release = _view(tag)
    held = {asset["name"]: asset["digest"] for asset in release["assets"]}
    changed = [path for path in files if held.get(path.name) != f"sha256:{sha256(path)}"]
    if changed and release["isImmutable"]:
        names = ", ".join(path.name for path in changed)
        warn(f"The release {tag} is immutable, so it does not get this run's {names}.")
    elif changed:
        _gh("upload", tag, "--clobber", *changed)
    prerelease = json.dumps(Version(source.version).is_prerelease)
    print(_gh("edit", tag, "--draft=false", f"--prerelease={prerelease}", f"--notes-file={notes}"))


def fetch_history(dist: Path) -> None:
    """Download the speed that the latest releases recorded."""
    (dist / FOLDER).mkdir(parents=True, exist_ok=True)
    for tag in _tags("--exclude-drafts", f"--limit={_RELEASES_PLOTTED}"):
        if any(asset["name"] == SPEED_FILE for asset in _view(tag)["assets"]):
            with tempfile.TemporaryDirectory(dir=dist) as folder:
                _gh("download", f"--pattern={SPEED_FILE}", f"--dir={folder}", "--", tag)
                Path(folder, SPEED_FILE).replace(dist / FOLDER / f"{tag.replace('/', '-')}.json")
            print(f"  {tag}")
