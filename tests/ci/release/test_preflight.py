"""What is refused before any build."""

import json
from dataclasses import replace

import pytest

from ci.release.command import run_session
from ci.steps import ReleaseError

ALL = "--allow-no-hardware"


@pytest.fixture
def preflight(pipeline, server):
    def preflight(*arguments, path="legacy/", **source):
        source = replace(pipeline.source, **{"repository": "https://a.test/us/it"} | source)
        index = f"--repository-url={server.url}{path}"
        run_session(replace(pipeline, source=source), "preflight", [index, *arguments])

    return preflight


@pytest.mark.parametrize(
    ("arguments", "source", "reason"),
    [
        ("cpu", {"tags": ("v0.2",)}, "expected v0.2.0"),
        ("cpu --dry-run", {"version": "0.3.0"}, "CHANGELOG.md has no entry under `## 0.3.0`"),
        ("cpu", {"version": "0.2.0+cu13"}, "PyPI takes no version with a"),
        ("cpu", {"repository": None}, "the repository's address is unknown"),
        ("", {}, "no device would run cu12-x86_64"),
        ("cu13 --hardware-runners=cu13-x86_64", {}, r"no device would run cu13-aarch64\."),
        ("cpu --hardware-runners=cu13", {}, "HARDWARE_RUNNERS is wrong"),
        (ALL, {}, "5 projects are new: .* PyPI takes 4 a day"),
        (f"cu13 {ALL} --attest", {}, "2 projects are new: .* one pending publisher"),
    ],
)
def test_what_could_not_be_published_is_refused(preflight, arguments, source, reason):
    with pytest.raises(ReleaseError, match=reason):
        preflight(*arguments.split(), **source)


def test_every_fault_is_told_at_once(preflight, server):
    server.server_close()
    with pytest.raises(ReleaseError, match=r"(?s)expected v0.2.0.*no device.*cannot read"):
        preflight(tags=())


def test_only_projects_that_are_new_to_pypi_count(preflight, server):
    preflight(ALL, path="")
    preflight("cpu", "--attest", "--dry-run", tags=())
    server.files["prefillkit-0.1.0.tar.gz"] = b""
    preflight(ALL)
    preflight("cu13", "--attest", "--hardware-runners=cu13-x86_64,cu13-aarch64")


def test_the_workflow_learns_what_to_build(
    preflight, gated_wheel, server, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path / "outputs"))
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    core = gated_wheel("cpu")
    server.files[core.path.name] = b""
    preflight("cu13", ALL, f"--machine={core.machine}")
    outputs = dict(line.split("=") for line in (tmp_path / "outputs").read_text().splitlines())
    assert outputs["wheels"] == f"cpu-{core.machine} cu13-{core.machine}"
    assert [each["machine"] for each in json.loads(outputs["machines"])] == [core.machine]
    machine, again = capsys.readouterr().out.split("::warning::")[1:]
    assert "wheel of cpu, cu13" in machine and f"already has {core.path.name}" in again
    assert outputs["drop-extras"] == "cu12,cann90,cann91"
