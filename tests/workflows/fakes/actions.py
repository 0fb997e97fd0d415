"""What the workflows' actions do, with a folder in place of GitHub's store.

actions.py NAME, with the action's inputs as JSON in $INPUTS.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

WORLD = Path(os.environ["WORLD"])
ARTIFACTS = WORLD / "artifacts"


def checkout(inputs):
    """Like the real one, it brings no other commit or tag unless it is asked to."""
    ref = os.environ["GITHUB_REF"]
    whole = inputs["fetch-depth"] == "0"
    options = ("--tags",) if whole else ("--depth=1", "--no-tags")
    subprocess.run(["git", "init", "--quiet"], check=True)
    origin = (WORLD / "origin").as_uri()
    subprocess.run(
        ["git", "fetch", "-q", "--update-head-ok", *options, origin, f"{ref}:{ref}"], check=True
    )
    subprocess.run(["git", "checkout", "--quiet", "--force", "--detach", ref], check=True)


def upload_artifact(inputs):
    patterns = inputs["path"].split()
    wanted = [pattern for pattern in patterns if not pattern.startswith("!")]
    found = {path for each in wanted for path in Path().glob(each + "**/*" * each.endswith("/"))}
    unwanted = {path for each in patterns if each.startswith("!") for path in Path().glob(each[1:])}
    files = [path for path in found - unwanted if path.is_file()]
    if not files and inputs["if-no-files-found"] == "error":
        sys.exit(f"No files were found at {patterns}")
    artifact, root = ARTIFACTS / inputs["name"], wanted[0].rpartition("/")[0]
    if artifact.exists() and inputs["overwrite"] != "true":
        sys.exit(f"The artifact {artifact.name} exists")
    shutil.rmtree(artifact, ignore_errors=True)
    for path in files:
        (artifact / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, artifact / path.relative_to(root))


def download_artifact(inputs):
    name = inputs["name"]
    found = [ARTIFACTS / name] if name else sorted(ARTIFACTS.glob(inputs["pattern"]))
    merged = len(found) == 1 or inputs["merge-multiple"] == "true"
    for artifact in found:
        folder = Path(inputs["path"], "" if merged else artifact.name)
        shutil.copytree(artifact, folder, dirs_exist_ok=True)


def cache(inputs):
    with (WORLD / "caches").open("a") as keys:
        print(inputs["key"], file=keys)


if __name__ == "__main__":
    globals()[sys.argv[1].replace("-", "_")](json.loads(os.environ["INPUTS"]))
