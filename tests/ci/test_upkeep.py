"""The locks, and what the workflows' linters leave unchecked."""

import re
import runpy

import nox
import pytest
import yaml
from packaging.requirements import Requirement

from ci.environments import LOCKS, ROOT
from ci.toml import read_toml


def requirements(path):
    return [Requirement(line) for line in re.findall(r"^\w[^\\\n]*", path.read_text(), re.M)]


def unmet(wanted, lock):
    locked = [(each.name, next(iter(each.specifier)).version) for each in requirements(lock)]
    return [
        str(each)
        for each in wanted
        if not any(name == each.name and version in each.specifier for name, version in locked)
    ]


@pytest.mark.parametrize("lock", LOCKS, ids=lambda path: path.parent.name)
def test_a_lock_is_current_hashed_and_watched(lock):
    assert not unmet(requirements(lock.with_suffix(".in")), lock), "Run: ci/nox -s lock"
    text = lock.read_text()
    assert len(re.findall(r"^\w.*\\\n +--hash=sha256:", text, re.M)) == len(requirements(lock))
    # It must serve behind any mirror.
    assert "://" not in text
    updates = yaml.safe_load((ROOT / ".github/dependabot.yml").read_text())["updates"]
    assert any(f"/{lock.parent.relative_to(ROOT)}" in each["directories"] for each in updates)


def test_the_tests_run_the_tools_that_a_release_does():
    group = read_toml(ROOT / "pyproject.toml")["dependency-groups"]["release"]
    assert not unmet(map(Requirement, group), ROOT / "ci/release/requirements.txt")


@pytest.mark.parametrize("path", sorted(ROOT.glob(".github/workflows/*")), ids=lambda p: p.name)
def test_every_job_has_a_timeout(path):
    jobs = yaml.safe_load(path.read_text())["jobs"]
    assert not [name for name, job in jobs.items() if not job.keys() & {"uses", "timeout-minutes"}]


def test_every_session_runs_somewhere():
    """A check that nothing runs would rot unseen."""
    # They need an NPU or a person, or a workflow runs their parts.
    by_hand = {"ascend_npu", "lock", "cann"}
    runpy.run_path(str(ROOT / "noxfile.py"))
    text = "".join(path.read_text() for path in ROOT.glob(".github/workflows/*"))
    called = re.findall(r"^[^#\n]*(?:nox -s|session:) (\w+)", text, re.M)
    assert nox.registry.get().keys() - by_hand == set(called)
