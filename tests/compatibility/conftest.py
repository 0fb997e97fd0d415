"""What was written for the previous release. `ci/nox -s compatibility` builds that release."""

from pathlib import Path

import pytest

from ci.previous_release import PreviousRelease


def pytest_addoption(parser):
    parser.addoption("--previous-source", type=Path)
    parser.addoption("--previous-builds", type=Path)


def previous_release(config):
    places = [config.getoption(f"previous_{name}") for name in ("source", "builds")]
    if not all(places):
        raise pytest.UsageError("the previous release is not given. Run: ci/nox -s compatibility")
    return PreviousRelease(*places)


def pytest_generate_tests(metafunc):
    if "example" in metafunc.fixturenames:
        examples = sorted(previous_release(metafunc.config).source.glob("examples/*.py"))
        assert examples
        metafunc.parametrize("example", examples, ids=lambda path: path.name)


@pytest.fixture(scope="session")
def previous(pytestconfig):
    return previous_release(pytestconfig)


@pytest.fixture(scope="session")
def manual(previous):
    pages = [previous.source / "README.md", *sorted(previous.source.glob("docs/*.md"))]
    return "\n".join(page.read_text() for page in pages)
