import os

import pytest

from ci.build.source import Source
from ci.gates.report import read_report
from ci.release.pipeline import Pipeline
from tests.ci.release.fake_index import FakeIndex
from tests.ci.release.fakes import VERSION, make_sdist, make_wheel, pass_gates


@pytest.fixture(autouse=True)
def own_credentials(monkeypatch):
    monkeypatch.setenv("TWINE_USERNAME", "someone")
    monkeypatch.setenv("TWINE_PASSWORD", "a-secret-token")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # These tests run in GitHub Actions too.
    for name in ("ACTIONS", "OUTPUT", "REPOSITORY"):
        monkeypatch.delenv(f"GITHUB_{name}", raising=False)


@pytest.fixture
def server():
    with FakeIndex() as server:
        yield server


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script first on PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    def write(name, text):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}")
        (tmp_path / "bin" / name).chmod(0o755)

    return write


@pytest.fixture
def run_main(tmp_path, monkeypatch):
    """Runs a gate on a fake core wheel. Gives its exit status and its report, if it wrote one."""
    monkeypatch.setattr("ci.gates.command.require_installed", lambda wheel: None)
    wheel, path = make_wheel(tmp_path).path, tmp_path / "report.json"

    def run(gate, *options):
        status = gate.main([f"--wheel={wheel}", f"--report={path}", *options])
        return status, path.exists() and read_report(path)

    return run


@pytest.fixture
def pipeline(tmp_path):
    """Of a tagged commit, with nothing built."""
    (tmp_path / "CHANGELOG.md").write_text(f"## {VERSION}\n\n- Faster.\n\n## 0.1.0\n\n- First.\n")
    return Pipeline(Source(tmp_path, VERSION, "abc123", (f"v{VERSION}",)), tmp_path / "dist")


@pytest.fixture
def gated_wheel(pipeline):
    """Puts a variant's wheel under dist/, with reports that all passed."""
    make_sdist(pipeline.dist)

    def make(name, hardware=False, headers="Requires-Dist: torch>=2.10\n", **options):
        wheel = make_wheel(pipeline.dist, name, headers=headers, **options)
        pass_gates(wheel, pipeline.sdist, pipeline.source.commit, hardware)
        return wheel

    return make
