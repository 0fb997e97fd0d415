"""The GitHub release, the speed that it keeps, and the wait for the index."""

import json
import shlex
import sys
from dataclasses import replace

import pytest

from ci.publish import install_back
from ci.publish.attachments import attached_files
from ci.publish.github import fetch_history
from ci.publish.history import Speed, Timing, earlier_speeds, leading_to, speed_record, speeds
from ci.publish.index import Index
from ci.publish.trends import trends
from ci.publish.upload import Release
from ci.steps import ReleaseError
from tests.ci.release.fakes import report
from tests.workflows.fakes import gh


@pytest.fixture
def releases(tmp_path, monkeypatch, program):
    program("gh", f'{shlex.join([sys.executable, "-S", gh.__file__])} "$@"')
    for name in ("WORLD", "GH_TOKEN", "GH_REPO"):
        monkeypatch.setenv(name, str(tmp_path))
    return gh.Releases(tmp_path)


@pytest.fixture
def release(pipeline, gated_wheel):
    """As `publish` leaves it, without the time that its plots take."""
    core = gated_wheel("cpu")
    timing = {"workload": "conv/a", "ratio": 0.5}
    report(core, "regression", results=[timing], previous="prefillkit-0.1.0-py3-none-any.whl")
    release = Release.of(pipeline.source, pipeline.sdist, [core])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ci.publish.attachments.report_page", lambda _: "first")
        pipeline._write_attachments(release, waived=False)
    return release


def test_a_rerun_renews_what_changed_unless_that_is_immutable(pipeline, release, releases, capsys):
    pipeline.announce()
    names = {path.name for path in (*release.files, *attached_files(pipeline.dist))}
    assert releases.assets("v0.2.0").keys() == names
    (pipeline.dist / "report.html").write_text("second")
    releases.immutable.touch()
    pipeline.announce()
    assert "immutable, so it does not get this run's report.html." in capsys.readouterr().out
    releases.immutable.unlink()
    pipeline.announce()
    assert releases.assets("v0.2.0")["report.html"] == b"second"


def test_only_the_files_that_were_published_are_announced(pipeline, release, releases):
    with pytest.raises(ReleaseError, match=r"it is of 0\.2\.0, expected 0\.3\.0"):
        replace(pipeline, source=replace(pipeline.source, version="0.3.0")).announce()
    pipeline.sdist.write_text("built again")
    with pytest.raises(ReleaseError, match=r"tar\.gz changed since"):
        pipeline.announce()
    assert not releases.tags()


def test_a_releases_speed_comes_back_from_github(pipeline, release, releases):
    pipeline.announce()
    fetch_history(pipeline.dist)
    (speed,) = earlier_speeds(pipeline.dist)
    assert [speed] == speeds(release)
    assert (speed.previous, speed.time_over_previous) == ("0.1.0", {"conv/a": 0.5})
    assert speed.timings == [Timing("cpu", "conv/a", 1, 9, 0.5)]


def test_a_record_that_cannot_be_read_is_named_and_left_out(pipeline, release, capsys):
    good = json.dumps(speed_record(release))
    slips = (good[:-1], "[]", good.replace('"version": 1', '"version": 2'))
    (pipeline.dist / "history").mkdir()
    for text in (*slips, good.replace("0.5}", "0}"), good.replace("0.1.0", "first")):
        (pipeline.dist / "history" / "old.json").write_text(text)
        assert not earlier_speeds(pipeline.dist)
        assert "The report leaves out old.json" in capsys.readouterr().out


def test_the_plots_follow_one_wheel_through_its_releases():
    def speed(release, previous, ratio, share, machine="x86_64"):
        timings = [Timing("cpu", "a", 1, 1, share)]
        return Speed(release, "cpu", machine, None, 2, timings, previous, {"a": ratio})

    earlier = [
        speed("0.9", "0.8", 0.5, 0.2),
        speed("0.10rc1", "0.9", 3, 0.3),
        speed("0.10", "0.9", 7, 0.9),
        speed("0.11", "0.10", 7, 0.9),
        speed("0.7", None, 7, 0.9, machine="aarch64"),
    ]
    times, shares = (f.axes[0] for f in trends(leading_to(speed("0.10", "0.9", 0.8, 0.4), earlier)))
    assert list(times.lines[0].get_ydata()) == [2.5, 1.25, 1]
    assert [label.get_text() for label in times.get_xticklabels()] == ["0.10", "0.9", "0.8"]
    assert list(shares.lines[0].get_ydata()) == [0.2, 0.3, 0.4]


def test_an_index_that_lacks_a_file_fails_the_install(pipeline, release, server, monkeypatch):
    monkeypatch.setattr(install_back, "_WAIT_SECONDS", 0)
    server.files = {path.name: path.read_bytes() for path in release.files[:-1]}
    with pytest.raises(ReleaseError, match=r"still lacks prefillkit-0\.2\.0\.tar\.gz$"):
        pipeline.verify(Index.at(server.url))
