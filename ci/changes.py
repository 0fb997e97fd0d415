"""Prints the emulators' sessions that the checkout's changes can reach, or all if it cannot tell.

The base is CI_BASE, or else the main branch.
"""

import os
import subprocess
from fnmatch import fnmatchcase
from pathlib import Path

#: The first pattern that fits a path gives its sessions. A path that none fits reaches all.
_REACH = (
    (("*cuda*", "*triton*", "ci/gpu/*", "ci/build/nvcc_alone.py"), {"cuda"}),
    (("*ascend*", "*aclnn*", "ci/emulators/cann/*"), {"ascend"}),
    # What fills in a backend's arguments, and what judges its results.
    (("ops/*/native.py", "ops/runtime/library/*"), {"cuda", "ascend"}),
    (("ops/*cases.py", "ops/*/workloads.py", "ops/runtime/gating/*"), {"cuda", "ascend"}),
    (("ops/*.py", "ops/*/cpu/*", "models/*", "distributed/*", "src/*", "tests/*/*"), set[str]()),
    (("tests/test_*", "benchmarks/*", "examples/*.py", "docs/*", "*.md"), set[str]()),
    (("ci/publish/*", "ci/release/*", "ci/operator_table.py", "docker/*", ".github/*"), set[str]()),
)
SESSIONS = ("cuda", "ascend")


def _git(root: Path, *arguments: str) -> str | None:
    done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True)
    return None if done.returncode else done.stdout


def _merge_base(root: Path) -> str | None:
    named = os.environ.get("CI_BASE")
    for branch in [named] if named else ["origin/main", "main"]:
        if found := _git(root, "merge-base", "--", branch, "HEAD"):
            return found.strip()
    return None


def sessions_to_run(root: Path) -> list[str]:
    base = _merge_base(root)
    changed = base and _git(root, "diff", "-z", "--name-only", "--no-renames", base)
    new = _git(root, "ls-files", "-z", "--others", "--exclude-standard") or ""
    # With no change at all, the base is the commit under test, which tells nothing.
    if changed is None or not (paths := (changed + new).split("\0")[:-1]):
        return list(SESSIONS)
    reached = set[str]()
    for path in paths:
        fits = (names for globs, names in _REACH if any(fnmatchcase(path, g) for g in globs))
        reached |= next(fits, set(SESSIONS))
    return [name for name in SESSIONS if name in reached]


if __name__ == "__main__":
    print(*sessions_to_run(Path(__file__).parent.parent))
