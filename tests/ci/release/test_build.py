"""Choosing images and variants. `docker` here is a script that only keeps a list of images."""

import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from ci.build import images as images_module
from ci.build.builders import DockerBuilder, HostBuilder
from ci.build.images import Images, UnavailableError
from ci.build.source import ROOT, Source
from ci.release.building import build
from ci.release.command import run_session
from ci.steps import ReleaseError
from ci.variant_tables import generated_files, jobs
from ci.variants import all_machines, all_variants, this_machine, variant_named
from tests.ci.release.fakes import library, make_sdist, make_wheel

DOCKER = """
cd "$(dirname "$0")"
echo "$@" >> log
case $1 in
  image) grep -xF "$4" images;;
  pull) grep -xF "$2" registry >> images || { echo "no such host"; exit 1; };;
  build) echo "${3#--tag=}" >> images; cat "$6/Dockerfile" "$6"/*/specs >> inputs; true;;
esac
"""
PUBLIC = "public.test/manylinux"
(OTHER,) = all_machines().keys() - {this_machine().name}


@pytest.fixture
def docker(tmp_path, monkeypatch, program):
    program("docker", DOCKER)
    folder = tmp_path / "bin"
    for name in ("images", "registry", "log"):
        (folder / name).touch()
    monkeypatch.setattr(images_module, "_public_base", lambda machine: PUBLIC)
    monkeypatch.setattr(
        images_module.base_image,
        "import_base_image",
        lambda tag, machine: (folder / "images").write_text(f"{tag}\n"),
    )
    monkeypatch.setattr(images_module, "_download_build_tools", lambda folder: None)
    monkeypatch.setattr(images_module.toolchains, "install", note_specs)
    return folder


def note_specs(prefix, *specs, runs_at):
    prefix.mkdir()
    (prefix / "specs").write_text(" ".join(specs))


def builds(docker):
    return [line for line in (docker / "log").read_text().splitlines() if line.startswith("build")]


def image_of(variant, **bases):
    return Images(this_machine(), bases).builder(variant)


def test_an_image_is_built_again_only_when_its_inputs_change(docker):
    (docker / "registry").write_text(PUBLIC)
    cu13 = variant_named("cu13")
    first = image_of(cu13)
    assert image_of(cu13) == first
    core, plugin = builds(docker)
    assert f"BASE={PUBLIC}" in core
    assert "BASE=prefillkit-builder-cpu" in plugin
    assert "cuda-version=13.0" in (docker / "inputs").read_text()
    assert image_of(replace(cu13, conda=("cuda-version=13.1",))) != first
    assert len(builds(docker)) == 3


def test_the_base_is_made_from_packages_only_when_asked(docker):
    with pytest.raises(UnavailableError, match=r"no such host\n.*--base packages"):
        image_of(variant_named("cpu"))
    image_of(variant_named("cpu"), cpu="packages")
    (command,) = builds(docker)
    assert "BASE=prefillkit-builder-base" in command


@pytest.mark.parametrize("name", all_variants())
def test_an_image_is_built_offline_and_learns_of_no_mirror(docker, monkeypatch, name):
    for setting in ("PIP_INDEX_URL", "CONDA_CHANNEL_ALIAS"):
        monkeypatch.setenv(setting, "https://me:hidden@mirror.test/")
    (docker / "registry").write_text(PUBLIC)
    image_of(variant_named(name), **{name: PUBLIC})
    for command in builds(docker):
        assert "--network=none" in command and re.findall(r"--build-arg=(\w+)", command) == ["BASE"]
    assert set(re.findall(r"^ARG (\w+)", (docker / "inputs").read_text(), re.M)) == {"BASE"}


def test_a_base_that_was_asked_for_is_never_replaced(docker):
    with pytest.raises(UnavailableError, match=r"cannot pull mirror\.test/base"):
        image_of(variant_named("cpu"), cpu="mirror.test/base")
    (docker / "registry").write_text("mirror.test/cann")
    image_of(variant_named("cann91"), cann91="mirror.test/cann")
    assert "BASE=mirror.test/cann" in builds(docker)[0]


def test_cann_says_what_it_lacks(docker):
    if shutil.which("bisheng"):
        pytest.skip("this machine has CANN")
    with pytest.raises(UnavailableError, match=r"bisheng is not on PATH; install CANN 9\.0"):
        HostBuilder().prepare(variant_named("cann90"))
    with pytest.raises(UnavailableError, match=r"cannot pull .*9\.1\.0|needs Python 3\.11"):
        DockerBuilder({}).prepare(variant_named("cann91"))
    (guard,) = (
        line.removeprefix("RUN ")
        for line in (ROOT / "docker/ascend.Dockerfile").read_text().splitlines()
        if line.startswith("RUN command")
    )
    done = subprocess.run(guard, shell=True, capture_output=True, text=True)
    assert done.returncode == 1 and "no bisheng" in done.stderr


def test_only_the_core_is_cross_built():
    with pytest.raises(UnavailableError, match=f"needs an {OTHER} machine"):
        HostBuilder(all_machines()[OTHER]).prepare(variant_named("cu13"))


class CoreOnly:
    """A builder that has only the core's toolchain, and makes these libraries in turn."""

    def __init__(self, *libraries):
        self.machine = this_machine()
        self.libraries = iter(libraries)

    def prepare(self, variant):
        if variant.is_plugin:
            raise UnavailableError("no toolkit")
        return "a fake"

    def compile(self, wheel, project, epoch):
        assert (project / "PKG-INFO").exists()
        files = {"prefillkit/libprefillkit_cpu.so": next(self.libraries)}
        make_wheel(wheel.path.parent, files=files)


def test_unnamed_variants_are_listed_and_named_ones_fail(pipeline, monkeypatch, capsys):
    monkeypatch.setattr(Source, "build_sdist", lambda self, folder: make_sdist(folder))
    (wheel,) = pipeline.wheels([], CoreOnly(library()), twice=False)
    assert wheel.path.exists()
    left_out = [line for line in capsys.readouterr().out.splitlines() if "not built" in line]
    assert len(left_out) == len(all_variants()) * len(all_machines()) - 1
    assert all(line.endswith(("no toolkit", "machine")) for line in left_out)
    with pytest.raises(ReleaseError, match=r"cu12 \w+ did not build: no toolkit"):
        pipeline.wheels([variant_named("cu12")], CoreOnly(), twice=False)


def test_a_wheel_that_fails_its_audit_leaves_no_wheel_behind(pipeline, gated_wheel):
    earlier, builder = gated_wheel("cpu"), CoreOnly(library(), library() + b"\0")
    with pytest.raises(ReleaseError, match="a second build differs"):
        build(builder, earlier.variant, pipeline.sdist, pipeline.source, twice=True)
    assert not list(pipeline.dist.rglob("*.whl"))
    assert earlier.reports() == [earlier.report("audit")]


@pytest.mark.parametrize(
    ("session", "arguments", "reason"),
    [
        ("wheels", ["cu11"], "expected one of cpu, cu12"),
        ("wheels", ["--base=cu12=image"], "built on cpu's image"),
        ("wheels", ["--base="], "expected an image"),
        ("wheels", [f"--machine={OTHER}", "--base=image"], "leave out --base"),
        ("gate", [f"--machine={OTHER}"], f"Run: ci/nox -s wheels -- cpu --machine {OTHER}"),
        ("gate", [f"--machine={OTHER}", "cu13"], "qemu runs only the core"),
        ("gate", [f"--machine={OTHER}", "--hardware"], "qemu runs only the core"),
        ("gate", ["--simulator"], "name only CANN variants"),
        ("gate", ["--simulator", "cann91", "cu13"], "name only CANN variants"),
        ("gate", ["--base=cann91=image"], "needs --simulator"),
        ("release", ["--all", "cpu"], "not both"),
        ("release", ["--all", "--attest"], "needs --repository"),
        ("release", ["--all", "--previous=/nowhere"], "expected a folder of wheels"),
        ("release", ["--repository-url="], "must start with https"),
        ("gate", [], "Run: ci/nox -s wheels -- cpu"),
    ],
)
def test_bad_arguments_stop_before_any_work(pipeline, session, arguments, reason):
    with pytest.raises((ValueError, ReleaseError), match=reason):
        run_session(pipeline, session, arguments)
    assert not pipeline.dist.exists()


def test_the_extras_and_the_docs_follow_the_matrix():
    for path, text in generated_files().items():
        assert path.read_text() == text, "Run: python -m ci.variant_tables write"
        assert all(name in text for name in all_variants() if name != "cpu")


def test_each_wheel_is_gated_by_one_job():
    matrices = jobs(["cu13-x86_64"])
    assert len(matrices["build"]) == len(all_variants()) * len(all_machines())
    (job,) = matrices["hardware"]
    assert (job["variant"], job["machine"]) == ("cu13", "x86_64")
    assert matrices["hosted"] == [each for each in matrices["build"] if each != job]
    assert {job["variant"] for job in matrices["cann"]} == {"cann90", "cann91"}
    with pytest.raises(ValueError, match="cu13-x86'"):
        jobs(["cu13-x86"])
    assert jobs([], only=["cu13-x86_64"])["build"] == [job]
    assert not jobs([], cann=False)["cann"] and jobs([], ["cann90-x86_64"], cann=False)["cann"]
    with pytest.raises(ValueError, match="cpu-arm'"):
        jobs([], only=["cpu-arm"])
