"""A CANN wheel's whole way, from its build to an install, in an image that imitates CANN.

The wheel is labelled, and stays out of dist/.
"""

import os
import shutil
from pathlib import Path

from ..build.builders import DockerBuilder
from ..build.images import Images, build_image
from ..build.source import ROOT, Source
from ..emulators.aclnn.headers import caller_headers
from ..gates.clean_room import clean_room
from ..publish.attachments import write_attachments
from ..publish.install_back import rehearse
from ..publish.local_index import local_index
from ..publish.upload import Release
from ..steps import ReleaseError, run, stage
from ..variants import this_machine, variant_named
from .gating import gate_on_simulator
from .pipeline import Pipeline

#: Its glibc is the base image's, and on x86-64 its extra brings no torch_npu, which needs CANN.
_VARIANT = "cann90"
_BASES = {"cpu": "packages"}
_EMULATORS = ("aclnn/include/**/*.h", "aclnn/*.cpp", "ascend/*.h", "ascend/machine.cpp")


def fake_image() -> str:
    emulators, headers = ROOT / "ci" / "emulators", caller_headers()
    paths = (p for each in (*_EMULATORS, "cann/fake_toolkit/*") for p in emulators.glob(each))
    files = {f"emulators/{p.relative_to(emulators)}": p for p in paths if p.is_file()}
    files |= {str(path.relative_to(headers)): path for path in headers.glob("acl/**/*.h")}
    base = Images(this_machine(), _BASES).builder(variant_named("cpu"))
    return build_image("fake-cann", "fake-cann", base, {"clang": ["clangxx=19"]}, files)


def _require_refusal(release: Release, folder: Path) -> None:
    """By the rules for a real index, though it is the embedded one that is named."""
    with stage("Offer it to a real index"), local_index(folder) as index:
        try:
            release.require_fit_for(index, allow_no_hardware=True)
        except ReleaseError as error:
            if "fake compiler" not in str(error):
                raise
            print(f"  refused: {error}")
        else:
            raise ReleaseError("a real index would get the fake's wheel")


def rehearse_cann(source: Source) -> None:
    if this_machine().name != "x86_64":
        raise ReleaseError("the rehearsal needs an x86_64 machine")
    pipeline = Pipeline(source, ROOT / "build" / "cann-rehearsal")
    shutil.rmtree(pipeline.dist, ignore_errors=True)
    image = fake_image()
    images = _BASES | {_VARIANT: image}
    variants = [variant_named(name) for name in (_VARIANT, "cpu")]
    plugin, core = pipeline.wheels(variants, DockerBuilder(images), twice=False)
    gate_on_simulator(core, [plugin], images)
    # The core only carries the plugin here. Its own gates are the `release` session's.
    release = Release.of(source, pipeline.sdist, [plugin])
    with clean_room() as room:
        _require_refusal(release, room.folder / "real")
        # `prefillkit doctor` loads the plugin, so it needs what set_env.sh would give it.
        libraries = room.folder / "lib64"
        container = run("docker", "create", image, "true").split()[-1]
        try:
            run("docker", "cp", f"{container}:/usr/local/Ascend/cann/lib64", libraries)
        finally:
            run("docker", "rm", container)
        os.environ["LD_LIBRARY_PATH"] = str(libraries)
        room.install(core.path)
        rehearse(room, [plugin.path, core.path, pipeline.sdist], [core, plugin])
    print(*write_attachments(release, waived=False), sep="\n")
