"""A checkpoint's files, in a folder or on the hub."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .hub import Repository

_DOWNLOADS_AT_ONCE = 8


class Files:
    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        path = _as_path("name_or_folder", name_or_folder)
        cache = None if cache_dir is None else _as_path("cache_dir", cache_dir)
        if not isinstance(revision, str | None):
            raise TypeError(f"revision is {type(revision).__name__}, expected a string")
        self.name, self._folder = os.fspath(name_or_folder), path
        self.hub: Repository | None = None
        if path.is_file():
            raise NotADirectoryError(f"{self.name} is a file, expected the checkpoint's folder")
        if not path.is_dir():
            if self.name[0] in "/.~" or self.name.count("/") > 1:
                raise FileNotFoundError(f"there is no folder {self.name}")
            self.hub = Repository(self.name, revision, _as_token(token), cache)

    def on_disk(self, file: str) -> Path | None:
        """The file, if it needs no download."""
        if self.hub:
            return self.hub.cached(file)
        path = self._folder / file
        if path.is_symlink() and not path.exists():
            raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which is missing")
        return path if path.is_file() else None

    def has(self, file: str) -> bool:
        """This downloads nothing."""
        return self.hub.has(file) if self.hub else self.on_disk(file) is not None

    def find(self, file: str) -> Path | None:
        return self.hub.download(file) if self.hub else self.on_disk(file)

    def require(self, file: str) -> Path:
        if (path := self.find(file)) is None:
            raise self._lack(file)
        return path

    def require_all(self, files: Sequence[str]) -> list[Path]:
        """Several are downloaded at a time, and none if one is missing."""
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            for file, exists in zip(files, pool.map(self.has, files), strict=True):
                if not exists:
                    raise self._lack(file)
            return list(pool.map(self.require, files))

    def _lack(self, file: str) -> FileNotFoundError:
        if self.hub:
            return FileNotFoundError(f"there is no {file} of {self.name} {self.hub.where()}")
        return FileNotFoundError(f"{self.name} has no {file}")


def _as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} is {type(value).__name__}, expected a string or a path")
    if not os.fspath(value):
        raise ValueError(f"{name} is empty")
    return Path(os.path.expanduser(value))  # noqa: PTH111 (Path's raises for a stranger)


def _as_token(token: object) -> str | bool | None:
    """The HTTP client would quote a token that cannot be sent in its error."""
    if isinstance(token, bool | None):
        return token
    if not isinstance(token, str):
        raise TypeError(f"token is {type(token).__name__}, expected a string or a bool")
    if not (text := token.strip()) or not text.isascii() or not text.isprintable():
        raise ValueError("token is not one line of ASCII text")
    return text


def read_json(path: Path) -> dict[str, Any]:
    try:
        # Given bytes, json detects the encoding and skips a byte order mark.
        content = json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, expected a JSON object")
    return content
