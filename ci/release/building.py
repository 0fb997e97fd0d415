"""Building a wheel, and letting it into dist/ only through the audit."""

import shutil
import tempfile
from pathlib import Path

from ..build.builders import Builder, unpack
from ..build.source import Source
from ..build.wheel import Wheel
from ..gates.audit import audit
from ..gates.report import sha256
from ..steps import ReleaseError, stage
from ..variants import Variant


def _build_once(builder: Builder, wheel: Wheel, sdist: Path, source: Source) -> None:
    # Always the same path, because nvcc derives the names of private symbols from it.
    folder = source.root / "build" / "release" / f"{wheel.variant.name}-{wheel.machine}"
    shutil.rmtree(folder, ignore_errors=True)
    builder.compile(wheel, unpack(sdist, wheel.variant, folder), source.epoch)
    shutil.rmtree(folder)
    if not wheel.path.exists():
        raise ReleaseError(f"the build made no {wheel.path.name}")


def build(builder: Builder, variant: Variant, sdist: Path, source: Source, twice: bool) -> Wheel:
    """Build and audit a wheel. It appears beside the sdist only if it passes."""

    def wheel_in(folder: Path) -> Wheel:
        return Wheel.named(folder, variant, source.version, builder.machine.name)

    environment = builder.prepare(variant)
    final = wheel_in(sdist.parent)
    with tempfile.TemporaryDirectory(dir=sdist.parent) as scratch:
        draft, second = wheel_in(Path(scratch) / "first"), wheel_in(Path(scratch) / "second")
        final.discard()
        with stage(f"Build {variant.name}"):
            _build_once(builder, draft, sdist, source)
        if twice:
            with stage(f"Build {variant.name} again"):
                _build_once(builder, second, sdist, source)
        origin = {"commit": source.commit, "sdist_sha256": sha256(sdist), "builder": environment}
        with stage(f"Audit {variant.name}"):
            audit(draft, final.report("audit"), origin, second.path if twice else None)
        if draft.objects.exists():
            shutil.copytree(draft.objects, final.objects, dirs_exist_ok=True)
        draft.path.replace(final.path)
    return final
