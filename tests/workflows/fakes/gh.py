"""The `gh release` commands that a release uses, with a folder for each release."""

import argparse
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

FLAGS = {
    "list": ("--json", "--limit", "--exclude-drafts"),
    "view": ("--json",),
    "create": ("--draft", "--prerelease", "--verify-tag", "--title", "--notes-file"),
    "edit": ("--draft", "--prerelease", "--notes-file"),
    "upload": ("--clobber",),
    "download": ("--pattern", "--dir", "--repo", "--clobber"),
}
SWITCHES = ("--clobber", "--draft", "--exclude-drafts", "--prerelease", "--verify-tag")


class Releases:
    def __init__(self, world):
        self.folder = world / "releases"
        #: Files that change how it behaves.
        self.immutable, self.cut_off = world / "immutable", world / "cut-off"

    def tags(self):
        return sorted((path.stem for path in self.folder.glob("*.json")), reverse=True)

    def state(self, tag):
        if tag not in self.tags():
            sys.exit("release not found")
        return json.loads((self.folder / f"{tag}.json").read_text())

    def assets(self, tag):
        return {path.name: path.read_bytes() for path in (self.folder / tag).iterdir()}

    def is_immutable(self, tag):
        return self.immutable.exists() and not self.state(tag)["draft"]

    def save(self, tag, state, options):
        for key in ("draft", "prerelease"):
            state[key] = json.loads(getattr(options, key) or json.dumps(state[key]))
        state["notes"] = Path(options.notes_file).read_text()
        (self.folder / f"{tag}.json").write_text(json.dumps(state))

    def list(self, options):
        tags = [t for t in self.tags() if not (options.exclude_drafts and self.state(t)["draft"])]
        print(json.dumps([{"tagName": tag} for tag in tags]))

    def view(self, options, tag):
        self.state(tag)
        assets = [
            {"name": name, "digest": f"sha256:{hashlib.sha256(content).hexdigest()}"}
            for name, content in self.assets(tag).items()
        ]
        print(json.dumps({"assets": assets, "isImmutable": self.is_immutable(tag)}))

    def create(self, options, tag):
        (self.folder / tag).mkdir(parents=True)
        self.save(tag, {"draft": False, "prerelease": False}, options)

    def edit(self, options, tag):
        self.save(tag, self.state(tag), options)

    def upload(self, options, tag, *files):
        for path in map(Path, files):
            if self.is_immutable(tag) or (path.name in self.assets(tag) and not options.clobber):
                sys.exit(f"HTTP 422: cannot upload {path.name}")
            shutil.copy(path, self.folder / tag)
            if self.cut_off.exists():
                sys.exit("HTTP 502")

    def download(self, options, tag=None):
        if options.repo:
            # Another project's newest release, which only a faked session would read.
            return
        shutil.copy(self.folder / tag / options.pattern, options.dir)


def main(noun, verb, *arguments):
    assert noun == "release" and os.environ["GH_TOKEN"]
    assert "--repo" in arguments or os.environ["GH_REPO"]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    for flag in FLAGS[verb]:
        parser.add_argument(flag)
    # A switch may stand alone.
    spelled = [f"{a}=true" if a in SWITCHES else a for a in arguments if a != "--"]
    options = parser.parse_intermixed_args(spelled)
    getattr(Releases(Path(os.environ["WORLD"])), verb)(options, *options.words)


if __name__ == "__main__":
    main(*sys.argv[1:])
