"""A throw-away package index on loopback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from wsgiref.simple_server import WSGIRequestHandler, make_server

import pypiserver

from .index import Index


class _Quiet(WSGIRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def local_index(packages: Path) -> Iterator[Index]:
    """Serve the folder `packages` with pypiserver."""
    packages.mkdir(parents=True, exist_ok=True)
    # No accounts, and no redirect to a real index for names that it lacks.
    app = pypiserver.app(
        roots=[packages], authenticate=[], password_file=".", disable_fallback=True
    )
    with make_server("127.0.0.1", 0, app, handler_class=_Quiet) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield Index.at(f"http://127.0.0.1:{server.server_port}/", embedded=True)
        finally:
            server.shutdown()
