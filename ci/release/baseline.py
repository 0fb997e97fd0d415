"""The wheel that the regression gate times another against."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from ..build.builders import HostBuilder, build_plain
from ..build.plugins import stage as stage_plugin
from ..build.source import ROOT, Source
from ..build.wheel import Wheel
from ..previous_release import COMMIT, source_of
from ..publish.index import Index
from ..publish.previous import fetch_previous
from ..steps import run, stage

#: An index or a folder that holds released wheels, or a commit to build.
Previous = Index | Path | str


def merge_base(branch: str) -> str:
    return run("git", "merge-base", "--", branch, "HEAD", cwd=ROOT).split()[-1]


def built_from(commit: str, like: Wheel) -> Path:
    """With the same compiler and options, so that only the source differs. It is kept."""
    source = source_of(commit)
    kept = source.with_name(f"{like.variant.name}-{like.path.stem.rpartition('-')[2]}")
    if not kept.exists():
        with stage(f"Build {commit[:7]} to time against"), tempfile.TemporaryDirectory() as scratch:
            project = Path(scratch, "project")
            if like.variant.is_plugin:
                stage_plugin(like.variant, source, project)
            else:
                shutil.copytree(source, project)
            if "manylinux" in like.path.name:
                draft = replace(like, path=Path(scratch, "out", like.path.name))
                HostBuilder().compile(draft, project, Source.read(source).epoch)
                made = draft.path.parent
            else:
                made = build_plain(project, {}).parent
            shutil.move(made, kept)
    return next(kept.glob("*.whl"))


def baseline(wheel: Wheel, previous: Previous, downloads: Path) -> Path:
    if isinstance(previous, str):
        return built_from(previous, wheel)
    return fetch_previous(wheel, previous, downloads) or built_from(COMMIT, wheel)
