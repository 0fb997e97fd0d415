"""What may reach an index, and how. The "real" index is a server on loopback."""

import json
import re
import subprocess
from dataclasses import replace

import pytest

from ci.build.source import Source, unpack_sdist
from ci.build.wheel import FAKE_COMPILER_LABEL
from ci.gates.report import sha256
from ci.publish import index as index_module
from ci.publish.extras import extras_to_drop
from ci.publish.index import Index
from ci.publish.previous import fetch_previous
from ci.publish.upload import Release, upload
from ci.release.command import run_session
from ci.steps import ReleaseError, run
from tests.ci.release.fakes import VERSION, make_sdist, make_wheel, report


@pytest.fixture
def publish(pipeline, server):
    def publish(*arguments, **source):
        changed = replace(pipeline, source=replace(pipeline.source, **source))
        run_session(changed, "publish", [f"--repository-url={server.url}", *arguments])

    return publish


@pytest.fixture
def refused(publish, server):
    def refused(reason, *arguments, **source):
        with pytest.raises(ReleaseError, match=reason):
            publish(*arguments, **source)
        assert not server.uploads

    return refused


@pytest.mark.parametrize(
    ("name", "gate"),
    [
        *(("cpu", gate) for gate in ("audit", "accuracy", "speed", "regression", "install-oldest")),
        *(("cu13", gate) for gate in ("audit", "emulated", "install-newest")),
        ("cann91", "audit"),
    ],
)
def test_a_report_must_be_there_and_passed_and_of_these_bytes(gated_wheel, refused, name, gate):
    gated_wheel("cpu")
    wheel = gated_wheel(name)
    path = wheel.report(gate)
    good = json.loads(path.read_text())
    faults = {
        "failed the": {"passed": False},
        "not made for": {"wheel": {"sha256": "0" * 64}},
        "partial run": {"complete": False},
        "is from the other gate": {"gate": "other"},
    }
    for reason, fault in faults.items():
        path.write_text(json.dumps(good | fault))
        refused(reason, "--allow-no-hardware")
    path.unlink()
    refused(f"has no {gate} report", "--allow-no-hardware")


def test_a_real_index_needs_the_tag_the_changelog_and_the_commit(pipeline, gated_wheel, refused):
    gated_wheel("cpu")
    refused("tags are none, expected v0.2.0", tags=())
    refused("tags are v0.2.1, expected v0.2.0", tags=("v0.2.1",))
    refused("not a git commit's", commit=None)
    refused("not built from this commit", commit="def456")
    for text in ("## 0.2.0\n\n## 0.1.0\n- First.", "## 0.2.0rc1\n- Soon.", "## 0.2.0.post1\n- A."):
        (pipeline.source.root / "CHANGELOG.md").write_text(text)
        refused("CHANGELOG.md has no entry")


def test_wheels_must_come_from_the_sdist_that_goes_with_them(pipeline, gated_wheel, refused):
    gated_wheel("cpu")
    make_sdist(pipeline.dist, "# Changed since.")
    refused("built from another prefillkit-0.2.0.tar.gz")


def test_a_killed_release_resumes_and_says_what_lacks_hardware(
    pipeline, gated_wheel, publish, refused, server, capfd
):
    core, cuda, cann = map(gated_wheel, ("cpu", "cu13", "cann91"))
    refused(r"cu13 \w+ \(emulated\), cann91 \w+ \(none\)")

    server.room = 1
    with pytest.raises(
        ReleaseError, match=r"(?s)cann91.* was not uploaded.*someone:\*\*\*"
    ) as stopped:
        publish("--allow-no-hardware")
    server.room = 100
    publish("--allow-no-hardware")
    files = [cuda.path, cann.path, core.path, pipeline.sdist]
    assert server.uploads == [path.name for path in files]
    assert server.files == {path.name: path.read_bytes() for path in files}
    assert "someone:a-secret-token" in server.logins
    assert "a-secret-token" not in str(stopped.value) + "".join(capfd.readouterr())

    manifest = json.loads((pipeline.dist / "manifest.json").read_text())
    assert manifest["released_without_hardware"] == [cuda.path.name, cann.path.name]
    assert [each["evidence"] for each in manifest["wheels"]] == ["hardware", "emulated", "none"]
    notes = (pipeline.dist / "NOTES.md").read_text()
    assert "- Faster." in notes and "First" not in notes
    assert f"`{cann.path.name}` was compiled and audited, and has not run at all" in notes
    assert run("sha256sum", "--check", "SHA256SUMS", cwd=pipeline.dist).count(": OK") == 4


def test_a_refused_plugin_holds_back_the_core_that_names_it(pipeline, gated_wheel, server):
    core, known, new = map(gated_wheel, ("cpu", "cu13", "cu12"))
    server.files, server.room_for_projects = {"prefillkit_cu13-0.1.0-py3-none-any.whl": b""}, 1
    files = Release.of(pipeline.source, pipeline.sdist, [core, known, new]).files
    with pytest.raises(ReleaseError, match=r"(?s)cu12.*Too many new.*4 new projects a day"):
        upload(files, Index.at(server.url + "legacy/"))
    assert server.uploads == [known.path.name]


def test_the_cores_extras_name_only_our_own_projects(tmp_path, pipeline, gated_wheel, server):
    extra = 'Requires-Dist: Prefillkit_CU13>=0.1; extra == "cu13"\n'
    core, plugin = gated_wheel("cpu", headers=extra), gated_wheel("cu13")
    index = Index.at(server.url)
    Release.of(pipeline.source, pipeline.sdist, [core, plugin]).require_fit_for(index, True)
    alone = Release.of(pipeline.source, pipeline.sdist, [core])
    strangers = {"prefillkit_cu13-9-py3-none-any.whl": b""}
    earlier = make_wheel(tmp_path, version="0.1.0", headers=extra).path
    for server.files in ({}, strangers, {earlier.name: earlier.read_bytes()}):
        with pytest.raises(ReleaseError, match=r"name prefillkit-cu13, .*--drop-extras=cu12,cu13,"):
            alone.require_fit_for(index, True)
    server.files |= strangers
    assert extras_to_drop(index, VERSION, []) == ("cu12", "cann90", "cann91")


def test_a_dropped_extra_is_not_in_the_sdist(tmp_path):
    source = replace(Source.read(), dropped_extras=("cu12", "cann90"))
    metadata = (unpack_sdist(source.build_sdist(tmp_path), tmp_path) / "PKG-INFO").read_text()
    assert re.findall(r"^Requires-Dist: prefillkit-(\w+)", metadata, re.M) == ["cu13", "cann91"]


def test_pypi_gets_no_wheel_with_dead_links(pipeline, gated_wheel, server):
    release = Release.of(pipeline.source, pipeline.sdist, [gated_wheel("cpu")])
    with pytest.raises(ReleaseError, match="the repository's address is unknown"):
        release.require_fit_for(Index.at(server.url + "legacy/"), False)


def test_a_dry_run_needs_no_tag_and_uploads_nothing(gated_wheel, publish, refused, server, capfd):
    core = gated_wheel("cpu")
    refused("not built from this commit", "--dry-run", commit="def456")
    publish("--dry-run", "--attest", tags=())
    assert not server.uploads
    assert f"would upload   {core.path.name}" in capfd.readouterr().out


def test_a_release_that_lacks_a_machine_says_so(pipeline, gated_wheel, publish, capfd):
    here = gated_wheel("cpu").machine
    other = {"x86_64": "aarch64", "aarch64": "x86_64"}[here]
    gated_wheel("cpu", machine=other)
    for arguments, warned in (((), False), ((f"--machine={here}",), True)):
        publish("--dry-run", *arguments)
        pages = [(pipeline.dist / name).read_text() for name in ("NOTES.md", "report.html")]
        for text in (capfd.readouterr().out, *pages):
            assert (f"has no {other} wheel of cpu" in text) == warned


def test_a_fake_compilers_wheel_reaches_no_real_index(gated_wheel, refused):
    gated_wheel("cpu")
    gated_wheel("cann91", files={"x.so": FAKE_COMPILER_LABEL})
    refused("a fake compiler built cann91", "--allow-no-hardware")


def test_the_core_can_be_released_alone(pipeline, gated_wheel, publish, server):
    core, _ = gated_wheel("cpu"), gated_wheel("cu13")
    publish("cpu")
    assert server.uploads == [core.path.name, pipeline.sdist.name]
    assert "without evidence" not in (pipeline.dist / "NOTES.md").read_text()


@pytest.mark.parametrize("gives_hashes", [True, False])
def test_other_bytes_under_a_name_stop_every_upload(gated_wheel, server, gives_hashes):
    core, plugin = gated_wheel("cpu"), gated_wheel("cu13")
    server.gives_hashes, server.files[core.path.name] = gives_hashes, b"other"
    with pytest.raises(ReleaseError, match="with other bytes"):
        upload([plugin.path, core.path], Index.at(server.url))
    assert not server.uploads
    server.files[core.path.name] = core.path.read_bytes()
    assert Index.at(server.url).missing([core.path]) == []


def test_an_index_that_is_down_is_not_taken_for_an_empty_one(gated_wheel, refused, server):
    gated_wheel("cpu")
    server.server_close()
    refused("cannot read")


def test_the_previous_release_is_the_newest_earlier_one(tmp_path, gated_wheel, refused, server):
    wheel, old = gated_wheel("cpu"), tmp_path / "old"
    assert fetch_previous(wheel, Index.at(server.url), tmp_path) is None
    expected = make_wheel(old, version="0.1.10")
    for version in ("0.1.9", "0.2.0rc1", VERSION, "0.3.0"):
        make_wheel(old, version=version)
    make_wheel(old, "cu13", "0.1.11")
    make_wheel(old, version="0.1.11", machine="riscv64")
    server.files = {path.name: path.read_bytes() for path in old.iterdir()}
    assert fetch_previous(wheel, old, tmp_path) == expected.path
    assert sha256(fetch_previous(wheel, Index.at(server.url), tmp_path)) == sha256(expected.path)
    refused(f"not timed against {expected.path.name}")


@pytest.mark.parametrize("gives_hashes", [True, False])
def test_the_previous_release_is_known_by_its_bytes(
    tmp_path, pipeline, gated_wheel, server, gives_hashes
):
    wheel, old = gated_wheel("cpu"), make_wheel(tmp_path, version="0.1.0").path
    report(wheel, "regression", previous=old.name, previous_sha256=sha256(old))
    release = Release.of(pipeline.source, pipeline.sdist, [wheel])
    server.gives_hashes, server.files[old.name] = gives_hashes, old.read_bytes()
    release.require_fit_for(Index.at(server.url), allow_no_hardware=False)
    server.files[old.name] = b"another build"
    with pytest.raises(ReleaseError, match="not timed against"):
        release.require_fit_for(Index.at(server.url), allow_no_hardware=False)


def test_a_wrong_guess_of_the_listing_is_not_taken_for_an_empty_index(server):
    with pytest.raises(ReleaseError, match="/upload/simple/; give --index-url"):
        Index.at(server.url + "upload").listing("prefillkit")
    assert Index.at(server.url + "upload", server.url + "simple/").listing("prefillkit") == {}


def test_credentials_are_read_out_only_to_the_index_that_asks(server):
    Index.at(server.url).listing("prefillkit")
    assert server.logins == {""}
    server.private = True
    with pytest.raises(ReleaseError, match="401"):
        Index.at("https://127.0.0.1/", server.url + "simple/").listing("prefillkit")
    Index.at(server.url, embedded=True).listing("prefillkit")
    assert server.logins == {"", "local:local"}
    Index.at(server.url).listing("prefillkit")
    assert "someone:a-secret-token" in server.logins


def test_tokens_reach_no_command_line_and_no_other_program(gated_wheel, server, monkeypatch):
    assert "a-secret-token" not in run("env")
    commands = []
    monkeypatch.setattr(index_module, "run", lambda *command, env: commands.append(command))
    Index.at(server.url).upload(gated_wheel("cpu").path)
    assert commands and "a-secret-token" not in str(commands)
    for url in (server.url.replace("//", "//me:hidden@"), server.url + "?hidden", "hidden"):
        with pytest.raises(ReleaseError) as error:
            Index.at(url)
        assert "hidden" not in str(error.value)


def test_an_attestation_travels_with_its_file(gated_wheel, server):
    path = gated_wheel("cpu").path
    attestation = path.with_name(f"{path.name}.publish.attestation")
    attestation.write_text("{}")
    Index.at(server.url).upload(path, attestation)
    assert server.attested


def test_an_index_is_found_by_name_and_its_listing_beside_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".pypirc").write_text(
        "[distutils]\nindex-servers = ours half\n[half]\nusername = me\n"
        "[ours]\nrepository = https://upload.a.test/legacy/\n"
    )
    assert Index.named("ours").simple_url == "https://a.test/simple/"
    assert Index.at("https://a.test/team").simple_url == "https://a.test/team/simple/"
    with pytest.raises(ReleaseError, match="Missing 'theirs'"):
        Index.named("theirs")
    with pytest.raises(ReleaseError, match=r"\[half\] in .* has no repository"):
        Index.named("half")


def test_the_checkout_is_read_from_git(tmp_path):
    def git(*arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.test")
        subprocess.run(["git", *identity, *arguments], cwd=tmp_path, check=True)

    (tmp_path / "pyproject.toml").write_text('[project]\nversion = "1.2"\n')
    (tmp_path / "CHANGELOG.md").write_text("\ufeff## [1.2] - 2026-01-01\r\n### Added\r\n- A.\r\n")
    assert Source.read(tmp_path).commit is None
    git("init", "--quiet")
    git("add", ".")
    git("commit", "--quiet", "--message=First")
    git("tag", "v1.2")
    Source.read(tmp_path).require_releasable()
    assert Source.read(tmp_path).changes() == "### Added\n- A."
    (tmp_path / "stray").touch()
    assert Source.read(tmp_path).commit is None
    # The sdist takes the file whatever the user's own settings say.
    (tmp_path / ".git" / "own-ignores").write_text("stray")
    git("config", "core.excludesFile", ".git/own-ignores")
    assert Source.read(tmp_path).commit is None
    git("config", "status.showUntrackedFiles", "no")
    assert Source.read(tmp_path).commit is None
