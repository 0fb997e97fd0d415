"""A checkpoint's files, in a folder or on the hub."""

import json
import os
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file


class Files:
    def __init__(self, name_or_folder: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            kind = type(name_or_folder).__name__
            raise TypeError(f"name_or_folder is {kind}, expected a string or a path")
        if not isinstance(revision, str | None):
            raise TypeError(f"revision is {type(revision).__name__}, expected a string")
        self.name, self._revision = os.fspath(name_or_folder), revision
        if not self.name:
            raise ValueError("name_or_folder is empty")
        path = Path(os.path.expanduser(self.name))  # noqa: PTH111 (Path's raises for a stranger)
        self._folder = path if path.is_dir() else None
        if path.is_file():
            raise NotADirectoryError(f"{self.name} is a file, expected the checkpoint's folder")
        is_hub_name = self.name[0] not in "/.~" and self.name.count("/") < 2
        if self._folder is None and not is_hub_name:
            raise FileNotFoundError(f"there is no folder {self.name}")

    def find(self, file: str) -> Path | None:
        if self._folder is None:
            return self._fetch(file, is_required=False)
        path = self._folder / file
        if path.is_symlink() and not path.exists():
            raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which is missing")
        return path if path.is_file() else None

    def require(self, file: str) -> Path:
        path = self.find(file) if self._folder else self._fetch(file, is_required=True)
        if path is None:
            raise FileNotFoundError(f"{self.name} has no {file}")
        return path

    def _fetch(self, file: str, is_required: bool) -> Path | None:
        try:
            found = cached_file(
                self.name,
                file,
                revision=self._revision,
                _raise_exceptions_for_missing_entries=is_required,
            )
        except OSError as error:
            raise OSError(f"cannot get {file} of {self.name}: {error}") from error
        if found is None:
            return None
        # The cache names a snapshot after its commit. A branch may move during a long download.
        self._revision = Path(found).parents[file.count("/")].name
        return Path(found)


def read_json(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, json detects the encoding and skips a byte order mark.
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, expected a JSON object")
    return content
