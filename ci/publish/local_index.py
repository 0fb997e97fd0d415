"""A throw-away package index on loopback."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..steps import ReleaseError
from .index import Index

_HOST = "127.0.0.1"
_START_SECONDS = 60


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return int(probe.getsockname()[1])


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


@contextmanager
def local_index(packages: Path) -> Iterator[Index]:
    """Serve the folder `packages` with pypiserver."""
    port = _free_port()
    packages.mkdir(parents=True, exist_ok=True)
    # No accounts, and no redirect to a real index for names that it lacks.
    options = ["-i", _HOST, "-p", str(port), "-a", ".", "-P", ".", "--disable-fallback"]
    command = [sys.executable, "-m", "pypiserver", "run", *options, str(packages)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise ReleaseError(f"pypiserver did not start:\n{log.read()}")
                time.sleep(0.1)
            yield Index.at(f"http://{_HOST}:{port}/", embedded=True)
        finally:
            server.terminate()
