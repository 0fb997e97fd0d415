"""A wheel of the variant matrix, and the files that are kept beside it."""

import platform
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from email.message import Message
from email.parser import BytesParser
from pathlib import Path

from ..steps import ReleaseError
from ..variants import Variant, all_machines, all_variants

#: The fake of bisheng writes this into all device code that it makes.
FAKE_COMPILER_LABEL = b"Made by prefillkit's fake of bisheng. It cannot run on an NPU."


@dataclass(frozen=True)
class Wheel:
    path: Path
    variant: Variant
    version: str
    machine: str

    @classmethod
    def named(cls, folder: Path, variant: Variant, version: str, machine: str) -> "Wheel":
        """The manylinux wheel that a build makes, whether or not it exists yet."""
        project = variant.project.replace("-", "_")
        name = f"{project}-{version}-py3-none-{variant.manylinux}_{machine}.whl"
        return cls(folder / name, variant, version, machine)

    @property
    def label(self) -> str:
        return f"{self.variant.name} {self.machine}"

    @property
    def objects(self) -> Path:
        """The object files of a CUDA library, which the emulator links in place of cudart's."""
        return self.path.parent / "objects" / self.path.stem

    def report(self, gate: str) -> Path:
        return self.path.parent / "reports" / f"{self.path.stem}.{gate}.json"

    def reports(self) -> list[Path]:
        pattern = self.report("*")
        return sorted(pattern.parent.glob(pattern.name))

    def metadata(self) -> Message:
        with zipfile.ZipFile(self.path) as archive:
            (name,) = (each for each in archive.namelist() if each.endswith(".dist-info/METADATA"))
            return BytesParser().parsebytes(archive.read(name))

    def is_from_fake(self) -> bool:
        """Told from the wheel's own bytes, so it holds wherever and however the wheel was built."""
        with zipfile.ZipFile(self.path) as archive:
            return any(FAKE_COMPILER_LABEL in archive.read(name) for name in archive.namelist())

    def discard(self) -> None:
        for path in (self.path, *self.reports(), *self.objects.glob("*")):
            path.unlink(missing_ok=True)


def built_wheels(
    folder: Path, version: str, variants: Sequence[Variant], machines: Sequence[str] = ()
) -> list[Wheel]:
    """The wheels in `folder`, of the named variants or else of all. A named one must be there."""
    found = []
    for variant in variants or all_variants().values():
        wheels = [Wheel.named(folder, variant, version, m) for m in machines or all_machines()]
        present = [wheel for wheel in wheels if wheel.path.exists()]
        if not present and (variants or not variant.is_plugin):
            others = "".join(f" --machine {m}" for m in machines if m != platform.machine())
            raise ReleaseError(
                f"{folder} has no {variant.name} wheel of version {version}. "
                f"Run: ci/nox -s wheels -- {variant.name}{others}"
            )
        found += present
    return found
