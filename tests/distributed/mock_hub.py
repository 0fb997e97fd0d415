"""A hub on 127.0.0.1 that serves one folder, and fails on request."""

import hashlib
import os
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

NAME, COMMIT = "maker/tiny", "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.faults = {}  # a file -> a status, "hang up" or "stall"
        self.token, self.is_mirror = None, False
        self.before_shard = lambda: None
        self.shards_sent = []
        self._closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def close(self):
        self._closed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, match = self.server, re.fullmatch(rf"/{NAME}/resolve/\w+/(.+)", self.path)
        if not match:
            return self.reply(404)
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401)
        fault, path = hub.faults.get(match[1]), hub.folder / match[1]
        if isinstance(fault, int):
            return self.reply(fault)
        if fault:
            return hub._closed.wait(60 if fault == "stall" else 0)
        if not path.exists():
            marks = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
            return self.reply(404, {} if hub.is_mirror else marks)
        body = path.read_bytes()
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.reply(206, {}, body[int(span[1]) : int(span[2]) + 1])
        if self.command == "GET" and path.suffix == ".safetensors":
            hub.shards_sent.append(path.name)
            hub.before_shard()
        etag = hashlib.sha256(body).hexdigest()
        return self.reply(200, {"ETag": f'"{etag}"', "X-Repo-Commit": COMMIT}, body)

    do_HEAD = do_GET

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *unused):
        pass


@contextmanager
def reaching(url, home, timeout=60, offline=False):
    """Within this, the hub is at `url`, no stored token is sent, and retries do not wait."""
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "default"),
        "HF_HUB_OFFLINE": offline,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_ETAG_TIMEOUT": timeout,
    }
    with (
        mock.patch.multiple(constants, **settings),
        mock.patch.dict(os.environ, no_proxy="127.0.0.1"),
        mock.patch.object(file_download, "_ETAG_RETRY_TIMEOUT", timeout),
        mock.patch.object(_http, "time", mock.Mock(wraps=_http.time, sleep=lambda _: None)),
    ):
        _http.close_session()
        try:
            yield
        finally:
            _http.close_session()
