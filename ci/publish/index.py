"""A package index: what it holds, and uploading what it lacks."""

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
from pypi_simple import DistributionPackage, NoSuchProjectError, ProjectPage, PyPISimple
from twine.exceptions import TwineException
from twine.utils import DEFAULT_CONFIG_FILE, get_repository_from_config

from ..gates.report import sha256
from ..logins import is_loopback, is_private, redacted
from ..steps import ReleaseError, credentials, run

_TIMEOUT_SECONDS = 60
_HTTPS_ONLY = "an index's URL must start with https:// and a host, or with http:// on loopback"
_Answer = TypeVar("_Answer")


def checked_url(url: str) -> str:
    """No message repeats the URL, because a bad one can hold a token."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if "@" in parts.netloc or parts.query:
        raise ReleaseError(
            "an index's URL must hold no credentials or query; "
            "set TWINE_USERNAME and TWINE_PASSWORD instead"
        )
    if parts.scheme not in ("http", "https") or not parts.hostname or not is_private(url):
        raise ReleaseError(_HTTPS_ONLY)
    return url


class _PrivateSession(requests.Session):
    """Holds links and redirects to the rule for an index's URL: ~/.netrc gives them logins too."""

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        if not is_private(url := request.url or ""):
            raise ValueError(f"it leads to {url}, but {_HTTPS_ONLY}")
        if is_loopback(url):
            options["proxies"] = {}
        return super().send(request, **options)


def project_of(path: Path) -> str:
    return path.name.split("-")[0].replace("_", "-")


def _usual_simple_url(upload_url: str) -> str:
    parts = urlsplit(upload_url)
    path = parts.path.rstrip("/")
    if path.endswith("/legacy"):
        # Warehouse, which runs PyPI, may take uploads on a host of their own.
        host = parts.netloc.removeprefix("upload.")
        return f"{parts.scheme}://{host}{path.removesuffix('legacy')}simple/"
    return f"{parts.scheme}://{parts.netloc}{path}/simple/"


@dataclass(frozen=True)
class Index:
    upload_url: str
    simple_url: str
    #: Its section of ~/.pypirc, which can hold its credentials.
    name: str | None = None
    embedded: bool = False
    #: Whether `simple_url` is only the usual place beside `upload_url`.
    guessed: bool = False

    @classmethod
    def at(cls, url: str, simple_url: str | None = None, *, embedded: bool = False) -> "Index":
        usual = _usual_simple_url(checked_url(url))
        return cls(url, checked_url(simple_url or usual), embedded=embedded, guessed=not simple_url)

    @classmethod
    def named(cls, name: str, simple_url: str | None = None) -> "Index":
        if "/" in name:
            raise ReleaseError("--repository takes a name; give a URL to --repository-url")
        try:
            url = str(get_repository_from_config(DEFAULT_CONFIG_FILE, name)["repository"])
        except TwineException as error:
            # Its other lines can quote the file.
            raise ReleaseError(str(error).splitlines()[0]) from None
        except KeyError as error:
            raise ReleaseError(f"[{name}] in {DEFAULT_CONFIG_FILE} has no repository") from error
        return replace(cls.at(url, simple_url), name=name)

    @property
    def is_pypi(self) -> bool:
        """Or another index that Warehouse runs, such as TestPyPI."""
        return urlsplit(self.upload_url).path.rstrip("/").endswith("/legacy")

    def _login(self) -> tuple[str, str]:
        # The embedded index checks no password, so the user's own never goes there.
        if self.embedded:
            return "local", "local"
        stored = get_repository_from_config(DEFAULT_CONFIG_FILE, self.name) if self.name else {}
        username, password = (
            os.environ.get(f"TWINE_{key.upper()}") or stored.get(key) or ""
            for key in ("username", "password")
        )
        return username, password

    def _ask(self, url: str, question: Callable[[PyPISimple], _Answer]) -> _Answer:
        with _PrivateSession() as session:
            session.trust_env = not self.embedded
            client = PyPISimple(self.simple_url, session=session)
            try:
                try:
                    return question(client)
                except requests.HTTPError as error:
                    # Credentials go only to the host that they are for, and only if it asks.
                    refusals = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
                    refused = error.response is not None and error.response.status_code in refusals
                    if not refused or urlsplit(url)[:2] != urlsplit(self.upload_url)[:2]:
                        raise
                    session.auth = self._login()
                    return question(client)
            except (OSError, ValueError) as error:
                raise ReleaseError(redacted(f"cannot read {url}: {error}")) from None

    def _require_simple_api(self, session: requests.Session) -> None:
        """A wrong address lacks every project too, and would hide the previous release."""
        # Streamed, so that the list of all projects is not downloaded.
        with session.get(self.simple_url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
            if response.status_code == HTTPStatus.NOT_FOUND:
                raise ReleaseError(f"no index answers at {self.simple_url}; give --index-url")

    def _page(self, project: str) -> ProjectPage | None:
        def question(client: PyPISimple) -> ProjectPage | None:
            try:
                return client.get_project_page(project, timeout=_TIMEOUT_SECONDS)
            except NoSuchProjectError:
                if self.guessed:
                    self._require_simple_api(client.s)
                return None

        return self._ask(self.simple_url, question)

    def has(self, project: str) -> bool:
        return self._page(project) is not None

    def listing(self, project: str) -> dict[str, DistributionPackage]:
        page = self._page(project)
        return {package.filename: package for package in page.packages} if page else {}

    def download(self, package: DistributionPackage, folder: Path) -> Path:
        path, verify = folder / Path(package.filename).name, bool(package.digests)
        self._ask(
            package.url,
            lambda client: client.download_package(package, path, verify, timeout=_TIMEOUT_SECONDS),
        )
        return path

    def sha256(self, package: DistributionPackage) -> str:
        with tempfile.TemporaryDirectory() as folder:
            return package.digests.get("sha256") or sha256(self.download(package, Path(folder)))

    def _holds(self, path: Path) -> bool:
        package = self.listing(project_of(path)).get(path.name)
        if package is None:
            return False
        if self.sha256(package) != sha256(path):
            raise ReleaseError(
                f"{self.simple_url} already has a {path.name} with other bytes. "
                "Publish the files of the first attempt, or raise the version."
            )
        return True

    def missing(self, files: Sequence[Path]) -> list[Path]:
        """The files that it lacks. One that it has with other bytes is an error."""
        return [path for path in files if not self._holds(path)]

    def upload(self, path: Path, attestation: Path | None = None) -> None:
        username, password = self._login()
        env: dict[str, str | None] = {} if self.embedded else {**credentials()}
        if is_loopback(self.upload_url):
            # A proxy would read the password.
            env["no_proxy"] = "*"
        env |= {"TWINE_USERNAME": username or None, "TWINE_PASSWORD": password or None}
        # twine would prefer this to a name. A wide screen keeps it from folding a token in two.
        env |= {"TWINE_REPOSITORY_URL": None, "COLUMNS": "10000"}
        where = f"--repository={self.name}" if self.name else f"--repository-url={self.upload_url}"
        options = ("--non-interactive", "--disable-progress-bar", where)
        files = ("--attestations", path, attestation) if attestation else (path,)
        try:
            run(sys.executable, "-m", "twine", "--no-color", "upload", *options, *files, env=env)
        except ReleaseError as error:
            # A server can quote what it was sent.
            text = "\n".join(line.rstrip() for line in str(error).splitlines())
            text = text.replace(password, "***") if password else text
            raise ReleaseError(f"{path.name} was not uploaded: {text}") from None
