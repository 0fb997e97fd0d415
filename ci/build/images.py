"""The builder images. A tag is a digest of the image's inputs, so an unchanged one is reused.

Whatever an image needs is downloaded outside it, so no mirror's address or login can enter it.
"""

import configparser
import hashlib
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import resources
from pathlib import Path

from .. import toolchains
from ..steps import ReleaseError, run, stage
from ..variants import Machine, Variant, this_machine
from . import base_image
from .source import BUILD_REQUIREMENTS, ROOT

#: Of the oldest base.
_GLIBC_MINOR = 28


class UnavailableError(ReleaseError):
    """This machine lacks something that a variant needs."""


def _tag(name: str, *inputs: str | bytes) -> str:
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    return f"prefillkit-builder-{name}:{digest[:12]}"


def _identity(image: str) -> str | None:
    try:
        return run("docker", "image", "inspect", "--format={{.Id}}", image).split()[-1]
    except ReleaseError:
        return None


def require_image(image: str) -> str:
    if _identity(image) is None:
        try:
            with stage(f"Pull {image}"):
                run("docker", "pull", image)
        except ReleaseError as error:
            reason = str(error).splitlines()[-1]
            raise UnavailableError(f"cannot pull {image}: {reason}") from error
    return image


def _public_base(machine: Machine) -> str:
    pins = configparser.ConfigParser(inline_comment_prefixes="#")
    pins.read_string(
        (resources.files("cibuildwheel") / "resources/pinned_docker_images.cfg").read_text()
    )
    return pins[machine.name]["manylinux_2_28"]


class Images:
    """`bases` replaces the base of a variant's image. The CUDA images stand on cpu's."""

    def __init__(self, machine: Machine, bases: Mapping[str, str]) -> None:
        self._machine, self._bases = machine, bases

    def builder(self, variant: Variant) -> str:
        try:
            run("docker", "version")
        except ReleaseError as error:
            reason = str(error).splitlines()[-1]
            raise UnavailableError(f"Docker is not usable ({reason}); try --host") from error
        if variant.image:
            base = require_image(self._bases.get(variant.name, variant.image))
            return build_image(variant.name, variant.backend, base, {})
        if variant.is_plugin:
            return build_image(variant.name, variant.backend, self._core, {"cuda": variant.conda})
        return self._core

    @cached_property
    def _core(self) -> str:
        packages = (*self._machine.compiler, self._machine.sysroot)
        return build_image("cpu", "cpu", self._core_base(), {"compiler": packages})

    def _core_base(self) -> str:
        chosen = self._bases.get("cpu")
        if chosen is None:
            try:
                return require_image(_public_base(self._machine))
            except UnavailableError as error:
                advice = "Name another with --base IMAGE, or give --base packages or --host"
                raise UnavailableError(f"{error}\n{advice}") from error
        if chosen != "packages":
            return require_image(chosen)
        recipe = (Path(each.__file__ or "").read_bytes() for each in (base_image, toolchains))
        tag = _tag("base", *recipe, self._machine.sysroot)
        if _identity(tag) is None:
            with stage("Image base"):
                base_image.import_base_image(tag, self._machine)
        return tag


def _download_build_tools(folder: Path) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, _GLIBC_MINOR + 1))]
    platforms = (f"--platform={tag}_{this_machine().name}" for tag in tags)
    wanted = ("--python-version=3.11", "--only-binary=:all:", "--no-deps", "--require-hashes")
    files = (f"--requirement={BUILD_REQUIREMENTS}", f"--dest={folder}")
    run(sys.executable, "-m", "pip", "download", *platforms, *wanted, *files)


def build_image(
    name: str,
    kind: str,
    base: str,
    prefixes: Mapping[str, Sequence[str]],
    files: Mapping[str, Path] = {},
) -> str:
    """From docker/<kind>.Dockerfile. Its context holds `files`, the build tools' wheels, and a
    folder of conda-forge packages for each of `prefixes`, which runs under /opt."""
    copied = {**dict(sorted(files.items())), "Dockerfile": ROOT / "docker" / f"{kind}.Dockerfile"}
    contents = (path.read_bytes() for path in (*copied.values(), BUILD_REQUIREMENTS))
    tag = _tag(name, str(_identity(base)), repr(prefixes), *contents)
    if _identity(tag) is None:
        with stage(f"Image {name}"), tempfile.TemporaryDirectory() as scratch:
            context = Path(scratch)
            for file, path in copied.items():
                (context / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, context / file)
            _download_build_tools(context / "wheels")
            for folder, packages in prefixes.items():
                toolchains.install(context / folder, *packages, runs_at=Path("/opt", folder))
            options = (f"--tag={tag}", "--network=none", f"--build-arg=BASE={base}")
            run("docker", "build", "--force-rm", *options, context)
    return tag
