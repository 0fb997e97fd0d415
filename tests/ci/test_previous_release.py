import subprocess

import pytest

from ci.previous_release import COMMIT, source_of


def test_a_commit_is_exported_and_a_missing_one_is_named(tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    (tmp_path / "file").write_text("released")
    for command in ("init", "add file", "commit --no-gpg-sign -m first"):
        subprocess.run([*git, *command.split()], check=True, capture_output=True)
    (tmp_path / "file").write_text("changed")
    assert (source_of("HEAD", tmp_path) / "file").read_text() == "released"
    with pytest.raises(ValueError, match=f"commit {COMMIT[:7]} is not in .*git fetch --unshallow"):
        source_of(COMMIT, tmp_path)
