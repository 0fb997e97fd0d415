"""pip, the embedded index and the real core, with a fake of the CUDA plugin."""

import sysconfig
import venv
from pathlib import Path

import pytest

from ci.build.source import ROOT
from ci.gates.clean_room import CleanRoom
from ci.publish.install_back import pip_install, rehearse
from ci.publish.local_index import local_index
from ci.toml import read_toml
from prefillkit.ops.runtime.library.cpu import CpuBackend
from tests.ci.release.fakes import make_wheel

EXTRA = 'Provides-Extra: cu13\nRequires-Dist: prefillkit-cu13>=0.1; extra == "cu13"\n'


def core_wheel(folder, version):
    files = {"prefillkit/ops/runtime/libprefillkit_cpu.so": CpuBackend().path.read_bytes()}
    packages = read_toml(ROOT / "pyproject.toml")["tool"]["scikit-build"]["wheel"]["packages"]
    for package, source in packages.items():
        for path in (*(ROOT / source).rglob("*.py"), *(ROOT / source).rglob("abi.h")):
            files[f"{package}/{path.relative_to(ROOT / source)}"] = path.read_text()
    return make_wheel(folder, version=version, files=files, headers=EXTRA)


@pytest.fixture
def room(tmp_path):
    """Has all of this environment but prefillkit."""
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "prefillkit" not in entry.name:
            (site / entry.name).symlink_to(entry)
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples" / "quickstart.py").touch()
    return CleanRoom(tmp_path)


@pytest.mark.nightly
def test_a_plugin_comes_with_its_extra_and_outlives_the_core(tmp_path, room, capfd):
    core, plugin = core_wheel(tmp_path, "0.1.0"), make_wheel(tmp_path, "cu13", "0.1.0")
    rehearse(room, [plugin.path, core.path], [core, plugin])
    assert "prefillkit-cu13 0.1.0 loads" in capfd.readouterr().out

    with local_index(tmp_path / "index") as index:
        later = core_wheel(tmp_path / "index", "0.2.0")
        assert list(pip_install(room, index, "-U", "prefillkit")) == [later.path.name]
        assert "prefillkit-cu13 0.1.0 loads" in room.run("-m", "prefillkit", "doctor", show=False)
