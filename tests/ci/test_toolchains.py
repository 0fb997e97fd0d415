"""Installing toolchains. `rattler` here is a fake that crashes any interpreter at its exit."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ci import toolchains

RATTLER = """
import atexit, os, signal

atexit.register(os.kill, os.getpid(), signal.SIGKILL)

Subdir = str

class VirtualPackage:
    detect = list

async def solve(channels, specs, platforms, virtual_packages):
    return specs

async def install(records, prefix, **options):
    prefix.mkdir()
    with open(prefix.parent / "log", "a") as log:
        print(*records, options["alternative_target_prefix"], options["platform"], file=log)
    if "absent" in records:
        raise RuntimeError("nothing provides absent")
"""


@pytest.fixture(autouse=True)
def rattler(tmp_path, monkeypatch):
    (tmp_path / "rattler.py").write_text(RATTLER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_an_install_survives_rattlers_exit(tmp_path):
    assert subprocess.run([sys.executable, "-c", "import rattler"]).returncode < 0
    toolchains.install(tmp_path / "gcc", "a", "b", machine="x86_64")
    toolchains.install(tmp_path / "moved", "c", runs_at="/opt/c", machine="aarch64")
    assert (tmp_path / "log").read_text() == "a b None linux-64\nc /opt/c linux-aarch64\n"


def test_callers_at_the_same_time_install_once():
    with ThreadPoolExecutor(3) as pool:
        (prefix,) = set(pool.map(toolchains.conda_prefix, ["gcc"] * 3, ["a"] * 3))
    assert (prefix.parent / "log").read_text().count("a None") == 1


def test_a_failure_is_shown_at_once_and_the_next_call_starts_afresh(capfd):
    for _ in range(2):
        with pytest.raises(toolchains.ToolchainError, match="installing absent ended with 1"):
            toolchains.conda_prefix("gcc", "absent")
        assert "nothing provides absent" in capfd.readouterr().err
