"""One commit of a repository on the hub.

This asks huggingface_hub itself: told that a file is optional, transformers' `cached_file` also
answers "missing" when the hub fails.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError


class Repository:
    """A file is missing only if the hub says so, or if it is not cached in offline mode."""

    def __init__(
        self, name: str, revision: str | None, token: str | bool | None, cache_dir: Path | None
    ) -> None:
        self._name, self._revision, self._token, self._cache_dir = name, revision, token, cache_dir
        self._commit: str | None = None

    def cached(self, file: str) -> Path | None:
        found = self._in_cache(file)
        return Path(found) if isinstance(found, str) else None

    def has(self, file: str) -> bool:
        return bool(self.cached(file) or self._ask(file, dry_run=True))

    def download(self, file: str) -> Path | None:
        if (found := self._ask(file, dry_run=False)) is None:
            return None
        # The cache names a snapshot after its commit. A branch may move during a long download.
        self._commit = Path(found).parents[file.count("/")].name
        return Path(found)

    def dtypes_in(self, shard: str) -> dict[str, str]:
        """Each tensor's dtype, for which only the shard's header is fetched."""
        with self._naming(shard):
            header = HfApi().parse_safetensors_file_metadata(
                self._name, shard, revision=self._commit or self._revision, token=self._token
            )
        return {name: tensor.dtype for name, tensor in header.tensors.items()}

    def where(self) -> str:
        """Where a missing file was looked for."""
        return "in the cache, and the hub is set offline" if is_offline_mode() else "on the hub"

    def _in_cache(self, file: str) -> object:
        """A path, a mark that the commit lacks the file, or None if the cache cannot tell."""
        with self._naming(file):
            commit = self._commit
            return commit and try_to_load_from_cache(self._name, file, self._cache_dir, commit)

    def _ask(self, file: str, dry_run: bool) -> Any:
        known = self._in_cache(file)
        if known or (self._commit and is_offline_mode()):
            return known if isinstance(known, str) else None
        with self._naming(file):
            try:
                return hf_hub_download(
                    self._name,
                    file,
                    revision=self._commit or self._revision,
                    token=self._token,
                    cache_dir=self._cache_dir,
                    dry_run=dry_run,
                )
            except RemoteEntryNotFoundError:
                return None
            except LocalEntryNotFoundError as error:
                # A mirror's 404 lacks the header by which huggingface_hub knows the hub's own.
                response = getattr(error.__cause__, "response", None)
                if response is not None and response.status_code == 404:
                    return None
                raise

    @contextmanager
    def _naming(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = _described(error)
            if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
                text = _described(error.__cause__)
                if self._commit and not is_offline_mode():
                    text += "\nIf the cache is complete, set HF_HUB_OFFLINE=1."
            raise OSError(f"cannot get {file} of {self._name}: {text}") from error


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
