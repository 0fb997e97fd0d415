"""Where a password may go. Every server here is on loopback, and no other host is asked."""

import io
import json
import platform
import subprocess
import sys
import tarfile
from http.server import BaseHTTPRequestHandler

import pytest
import requests

from ci import toolchains
from ci.build.source import ROOT
from ci.logins import exposed_mirror
from ci.publish.index import Index
from ci.steps import ReleaseError, run
from tests.ci.release.fake_index import FakeIndex


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    send = requests.adapters.HTTPAdapter.send

    def guarded(self, request, **options):
        assert request.url.startswith("http://127.0.0.1:")
        return send(self, request, **options)

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", guarded)


def answer(server, reply):
    """`reply` takes a request, and gives the status, the headers and the body."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_HEAD(self):
            status, headers, body = reply(self)
            self.send_response(status)
            for header in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(*header)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    server.RequestHandlerClass = Handler


@pytest.mark.parametrize("host", ["a.test", "127.0.0.1.a.test", "localhost.a.test", "192.0.2.1"])
def test_plain_http_is_for_loopback_alone(tmp_path, monkeypatch, host):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".pypirc").write_text(f"[pypi]\nrepository = http://{host}/\n")
    for index in (
        lambda: Index.at(f"HTTP://{host}/"),
        lambda: Index.at("https://a.test/", f"http://{host}/simple/"),
        lambda: Index.named("pypi"),
    ):
        with pytest.raises(ReleaseError, match="must start with https"):
            index()
    for near in ("localhost", "127.0.0.1:8080", "[::1]"):
        assert Index.at(f"http://{near}/").simple_url == f"http://{near}/simple/"


def test_a_redirect_to_plain_http_is_not_followed(server):
    answer(server, lambda _: (302, {"Location": "http://me:hidden@a.test/"}, b""))
    with pytest.raises(ReleaseError, match=r"leads to http://\*\*\*@a.test/, but"):
        Index.at(server.url).listing("prefillkit")


def test_a_proxy_does_not_see_a_loopback_login(gated_wheel, server, monkeypatch):
    server.private = True
    with FakeIndex() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        Index.at(server.url).upload(path := gated_wheel("cpu").path)
        assert path.name in Index.at(server.url).listing("prefillkit")
    assert not proxy.logins


def test_a_broken_pypirc_is_not_quoted(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".pypirc").write_text("[pypi]\npassword hidden\n")
    with pytest.raises(ReleaseError, match="pypirc") as error:
        Index.named("pypi")
    assert "hidden" not in str(error.value)


@pytest.mark.parametrize("name", ["PIP_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "CONDA_CHANNEL_ALIAS"])
def test_a_mirror_gets_its_login_only_over_https(monkeypatch, name):
    for fine in ("https://me:hidden@a.test", "http://a.test", "http://me:hidden@localhost:1"):
        monkeypatch.setenv(name, fine)
        assert exposed_mirror() is None
    monkeypatch.setenv(name, "https://b.test http://me:hidden@a.test")
    done = subprocess.run([sys.executable, "-m", "ci.logins"], cwd=ROOT, capture_output=True)
    assert done.returncode == 1 and name.encode() in done.stderr and b"hidden" not in done.stderr


def test_a_failed_program_does_not_show_a_mirror(monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://a.test/hidden/simple/")
    with pytest.raises(ReleaseError, match=r"\$PIP_INDEX_URL/torch https://\*\*\*@b") as error:
        run("sh", "-c", "echo ${PIP_INDEX_URL}torch https://me:$0@b.test; false", "hidden")
    assert "hidden" not in str(error.value).splitlines()[-1]


def test_a_toolchain_keeps_nothing_of_its_mirror(tmp_path, server, monkeypatch, capfd):
    facts = {"name": "tool", "version": "1", "build": "0", "build_number": 0, "depends": []}
    package = io.BytesIO()
    with tarfile.open(fileobj=package, mode="w:bz2") as archive:
        files = {"info/index.json": json.dumps(facts), "info/files": "tool", "tool": "text"}
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    served = {
        "noarch/repodata.json": json.dumps({"packages": {"tool-1-0.tar.bz2": facts}}).encode(),
        f"linux-{platform.machine().removeprefix('x86_')}/repodata.json": b"{}",
        "noarch/tool-1-0.tar.bz2": package.getvalue(),
    }

    def reply(request):
        body = served.get(request.path.removeprefix("/hidden/conda-forge/"), b"")
        return 200 if body else 404, {}, body

    answer(server, reply)
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", server.url.replace("//", "//me:hidden@") + "hidden")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    prefix = toolchains.conda_prefix("tool", "tool")
    assert (prefix / "tool").exists()
    assert not [p for p in prefix.rglob("*") if p.is_file() and b"hidden" in p.read_bytes()]

    served.clear()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "fresh"))
    with pytest.raises(toolchains.ToolchainError):
        toolchains.conda_prefix("tool", "tool")
    assert "hidden" not in capfd.readouterr().err
