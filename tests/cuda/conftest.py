"""These tests check a plugin that `ci/nox -s cuda` has built and installed."""

import pytest

from ci.build.cuda import cuda_builds
from ci.emulators.cuda import H100, EmulatedGpu


def pytest_addoption(parser):
    parser.addoption("--variant", choices=cuda_builds(), default="cu13")


@pytest.fixture(scope="session")
def build(pytestconfig):
    build = cuda_builds()[pytestconfig.getoption("variant")]
    if not build.library.exists():
        pytest.fail(f"{build.library} is missing. Run: ci/nox -s cuda -- {build.variant.name}")
    return build


@pytest.fixture
def gpu(build):
    return EmulatedGpu(build, H100)
