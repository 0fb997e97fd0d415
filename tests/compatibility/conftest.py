"""What earlier releases left with their users. Their source comes from git's history."""

import shutil
from pathlib import Path

import pytest

from ci.previous_release import source_of
from ci.toml import read_toml
from prefillkit.ops.runtime.library.cpu import CpuBackend


@pytest.fixture(scope="session")
def site_of(tmp_path_factory):
    """Lays out a checkout's package as its wheel does, but around today's CPU library."""

    def site_of(source: Path):
        site = tmp_path_factory.mktemp("site")
        settings = read_toml(source / "pyproject.toml")["tool"]["scikit-build"]
        for package, folder in settings["wheel"]["packages"].items():
            shutil.copytree(source / folder, site / package)
        shutil.copy(CpuBackend().path, site / "prefillkit/ops/runtime")
        (site / "prefillkit-0.dist-info").mkdir()
        (site / "prefillkit-0.dist-info/METADATA").write_text("Name: prefillkit\nVersion: 0\n")
        return site

    return site_of


@pytest.fixture(scope="session")
def previous_site(site_of):
    return site_of(source_of())
