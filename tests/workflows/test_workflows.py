"""The real workflow files, run by act."""

import json
import re
import subprocess
import sys
import tarfile
from functools import cache
from io import BytesIO

import pytest

from ci.build.source import ROOT
from ci.release.command import _parser
from ci.variants import all_machines, all_variants
from tests.workflows.world import REPOSITORY

ATTACHED = {"SHA256SUMS", "manifest.json", "sbom.cdx.json", "report.html", "speed.json"}
GATES = dict.fromkeys(("checks", "plan", "build", "hosted", "rehearse", "passed"), True)
RELEASE = GATES | dict.fromkeys(("preflight", "publish", "verify", "announce"), True)
#: Half the jobs, for a test that is about something else.
X86 = "--machine=x86_64"


def jobs(run):
    """Without `gates`, which only calls the others."""
    return {name: result for name, result in run.jobs.items() if name != "gates"}


@cache
def sessions():
    listing = subprocess.check_output([sys.executable, "-m", "nox", "-l"], cwd=ROOT, text=True)
    return set(re.findall(r"^[*-] (\S+)", listing, re.M))


def passed(run):
    """The fake of ci/nox takes any session and arguments, so ask the real ones."""
    assert {call[0] for call in run.calls} <= sessions()
    for session, _, *arguments in run.calls:
        if session in ("wheels", "gate"):
            _parser(session).parse_intermixed_args(arguments)
    return run.passed


def pull_request(world, head, **settings):
    sides = {"head": {"repo": {"full_name": head}}, "base": {"sha": "abc"}}
    payload = {"number": 1, "pull_request": sides}
    world.git("update-ref", "refs/pull/1/merge", "HEAD")
    return world.run("pull-request", "pull_request", payload, **settings)


def test_a_pull_request_gates_every_wheel_and_publishes_none(world):
    world.commit("1.0")
    variables = ["HARDWARE_RUNNERS=cu13-x86_64", "CANN_BUILDS_WORK=true"]
    run = pull_request(world, REPOSITORY, variables=variables)
    assert all("--against=abc" in call for call in run.calls if call[0] == "gate")
    assert passed(run) and jobs(run) == GATES | {"hardware": True}
    every = {f"{variant} {machine}" for variant in all_variants() for machine in all_machines()}
    assert run.wheels("wheels") == run.wheels("gate") == every
    manifest = json.loads((world.folder / "artifacts/gated/manifest.json").read_text())
    evidence = {f"{e['variant']} {e['machine']}": e["evidence"] for e in manifest["wheels"]}
    assert set(evidence) == every
    assert (evidence["cu13 x86_64"], evidence["cu13 aarch64"]) == ("hardware", "emulated")
    assert not world.index.uploads and not world.releases.tags()
    assert (world.folder / "caches").exists()


def test_a_forks_pull_request_stays_off_our_runners_and_cann_waits_for_its_variable(world):
    world.commit("1.0")
    env = ["ONLY_NOTE_CALLS=1"]
    run = pull_request(world, "other/fork", variables=["HARDWARE_RUNNERS=cu13-x86_64"], env=env)
    assert "hardware" not in run.jobs and "cu13 x86_64" in run.wheels("gate")
    assert not [wheel for wheel in run.wheels("wheels") if "cann" in wheel]


def test_failed_checks_stop_a_release_whose_wheels_passed(world):
    world.commit("1.0", tag="v1.0")
    run = world.push_tag("v1.0", f"cpu {X86}", env=["BROKEN=checks"])
    assert jobs(run) == GATES | {"preflight": True, "checks": False, "passed": False}
    assert not run.passed and not world.index.uploads


def test_a_tag_is_published_installed_and_announced(world):
    world.commit("1.0rc1", tag="v1.0rc1")
    run = world.push_tag("v1.0rc1", "cpu\ncu13 --allow-no-hardware", secrets=["PYPI_TOKEN=first"])
    assert passed(run) and jobs(run) == RELEASE
    projects = [name.split("-")[0] for name in world.index.uploads]
    assert projects == ["prefillkit_cu13"] * 2 + ["prefillkit"] * 3
    assert "__token__:first" in world.index.logins and not world.index.attested
    assert {call[1] for call in run.calls if call[0] == "verify"} == set(all_machines())
    assert not (world.folder / "caches").exists()

    state, assets = world.releases.state("v1.0rc1"), world.releases.assets("v1.0rc1")
    assert state["prerelease"] and not state["draft"]
    assert {name: assets[name] for name in assets.keys() - ATTACHED} == world.index.files
    assert assets.keys() >= ATTACHED
    files = f"https://github.com/{REPOSITORY}/blob/v1.0rc1"
    assert f"[this]({files}/docs/cuda.md)" in state["notes"]
    with tarfile.open(fileobj=BytesIO(assets["prefillkit-1.0rc1.tar.gz"])) as sdist:
        metadata = sdist.extractfile("prefillkit-1.0rc1/PKG-INFO").read().decode()
    assert f"Project-URL: Changelog, {files}/CHANGELOG.md" in metadata
    assert f"]({files}/docs/installing.md)" in metadata and "](docs/" not in metadata
    assert "prefillkit-cu13" in metadata and "Requires-Dist: prefillkit-cu12" not in metadata


def test_a_wrong_tag_and_the_default_settings_stop_the_first_job(world):
    world.commit("1.0", tag="v1.1")
    run = world.push_tag("v1.1", "")
    assert not run.passed and jobs(run) == {"preflight": False}
    for reason in ("expected v1.0", "no device would run cu12-x86_64", "PyPI takes 4 a day"):
        assert reason in run.log


def test_a_failed_variant_stops_its_release_but_not_the_cores(world):
    world.commit("1.0", tag="v1.0")
    broken = {"env": ["BROKEN=wheels cu13"], "secrets": ["PYPI_TOKEN=first"]}
    run = world.push_tag("v1.0", f"cpu cu13 --allow-no-hardware {X86}", **broken)
    assert not run.passed and not run.jobs["build"] and "publish" not in run.jobs
    assert (world.folder / "artifacts" / "reports-cpu-x86_64").exists()
    assert not world.index.uploads and not world.releases.tags()

    run = world.push_tag("v1.0", f"cpu {X86}", **broken)
    assert run.passed and jobs(run) == RELEASE and run.wheels("wheels") == {"cpu x86_64"}
    assert [name.split("-")[0] for name in world.index.uploads] == ["prefillkit"] * 2
    assert "This release has no aarch64 wheel of cpu" in run.log


def test_a_rerun_finishes_a_half_done_upload(world):
    world.commit("1.0", tag="v1.0")
    world.index.room = 1
    run = world.push_tag("v1.0", f"cpu {X86}")
    assert jobs(run) == GATES | {"preflight": True, "publish": False}
    assert len(world.index.uploads) == 1 and not world.releases.tags()

    world.index.room = 100
    world.releases.cut_off.touch()
    run = world.push_tag("v1.0", f"cpu {X86}")
    assert jobs(run) == RELEASE | {"announce": False}
    assert world.releases.state("v1.0")["draft"] and len(world.releases.assets("v1.0")) == 1

    world.releases.cut_off.unlink()
    assert world.push_tag("v1.0", f"cpu {X86}").passed
    assert len(world.index.uploads) == len(world.index.files) == 2 and world.index.attested
    state = world.releases.state("v1.0")
    assert not state["draft"] and not state["prerelease"]
    assert world.releases.assets("v1.0").keys() == ATTACHED | world.index.files.keys()


def dry_run(world):
    variables = [f"PUBLISH_OPTIONS=cpu {X86}"]
    run = world.run("release", "workflow_dispatch", {"ref": "refs/heads/main"}, variables)
    assert run.passed and jobs(run) == GATES | {"preflight": True, "dry-run": True}, run.log
    assert "would upload   prefillkit-1.0.tar.gz" in run.log
    assert not world.index.uploads and not world.releases.tags()


def test_a_dry_run_needs_no_tag_and_changes_nothing(world):
    world.commit("1.0")
    dry_run(world)


def test_a_fault_in_a_workflow_is_caught(world):
    """actionlint and zizmor pass this one."""
    world.edit(".github/workflows/gates.yml", "path: dist/reports/$", "path: dist/")
    world.commit("1.0")
    with pytest.raises(AssertionError, match="has no install-oldest report"):
        dry_run(world)


def test_the_nightly_runs_the_slow_sessions_and_simulates_each_cann_wheel(world):
    world.commit("1.0")
    run = world.run("nightly", "schedule", {})
    commands = {" ".join([session, *arguments]) for session, _, *arguments in run.calls}
    assert commands >= {"tests --nightly", "cuda cu13 --nightly", "ascend --nightly", "newest"}
    assert passed(run)
    every = {
        f"{variant}-{machine}" for variant in ("cann90", "cann91") for machine in all_machines()
    }
    reports = (world.folder / "artifacts").glob("simulated-*/*.emulated.json")
    assert {path.parent.name.removeprefix("simulated-") for path in reports} == every
