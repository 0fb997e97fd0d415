import os
from pathlib import Path

import pytest

from tests.ci.release.fake_index import FakeIndex
from tests.workflows.world import World


@pytest.fixture
def world(tmp_path):
    _, *routes = Path("/proc/net/route").read_text().splitlines()
    if routes or "ACT" not in os.environ:
        pytest.fail("these tests need act and a network without routes. Run: ci/nox -s workflows")
    with FakeIndex() as index:
        yield World(tmp_path, index)
