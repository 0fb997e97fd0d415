import subprocess

import pytest

from ci.changes import sessions_to_run

BOTH = ["cuda", "ascend"]


@pytest.fixture
def git(tmp_path, monkeypatch):
    monkeypatch.delenv("CI_BASE", raising=False)

    def git(command):
        identity = ("-c", "user.name=a", "-c", "user.email=a@example.com")
        subprocess.run(["git", "-C", tmp_path, *identity, *command.split()], check=True)

    git("init --initial-branch=main")
    git("commit --allow-empty --no-gpg-sign -m first")
    return git


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        *((path, []) for path in ("models/a/b.py", "ops/a/cpu/b.cpp", "docs/a.md", "tests/a/b.py")),
        *((path, ["cuda"]) for path in ("ops/a/cuda/b.cuh", "tests/cuda/a.py")),
        *((path, ["ascend"]) for path in ("ops/a/aclnn/b.h", "ci/emulators/ascend/a.h")),
        *((path, BOTH) for path in ("ops/a/validate.h", "ops/a/native.py", "tests/conftest.py")),
        ("never/seen", BOTH),
    ],
)
def test_a_path_reaches_its_emulators_committed_or_not(tmp_path, git, path, expected):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).touch()
    assert sessions_to_run(tmp_path) == expected
    for command in ("switch -c topic", "add .", "commit --no-gpg-sign -m second"):
        git(command)
    assert sessions_to_run(tmp_path) == expected


def test_without_a_base_everything_runs(tmp_path, git, monkeypatch):
    assert sessions_to_run(tmp_path) == BOTH
    (tmp_path / "README.md").touch()
    git("branch --move other")
    assert sessions_to_run(tmp_path) == BOTH
    for base, expected in {"other": [], "none": BOTH}.items():
        monkeypatch.setenv("CI_BASE", base)
        assert sessions_to_run(tmp_path) == expected
