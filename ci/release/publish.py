"""Deciding whether gated wheels may go to an index, and sending them there."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..gates.report import sha256
from .evidence import Gated, gated
from .index import Index
from .previous import previous_on
from .source import Source
from .steps import ReleaseError, credentials, run
from .wheel import Wheel


@dataclass(frozen=True)
class Release:
    source: Source
    sdist: Path
    wheels: Sequence[Gated]

    @classmethod
    def of(cls, source: Source, sdist: Path, wheels: Sequence[Wheel]) -> "Release":
        """Raises unless every wheel passed its gates, and was built from this sdist."""
        if not sdist.exists():
            raise ReleaseError(f"{sdist} is missing. Run: ci/nox -s wheels")
        release = cls(source, sdist, [gated(wheel) for wheel in wheels])
        for each in release.wheels:
            if each.reports["audit"]["sdist_sha256"] != sha256(sdist):
                raise ReleaseError(
                    f"{each.wheel.path.name} was built from another {sdist.name}. "
                    f"Run: ci/nox -s wheels -- {each.wheel.variant.name}"
                )
        return release

    @property
    def files(self) -> list[Path]:
        """In the order of upload: the core's extras need the plugins, and pip would compile an
        sdist that came before the core."""
        ordered = sorted(self.wheels, key=lambda each: not each.wheel.variant.is_plugin)
        return [*(each.wheel.path for each in ordered), self.sdist]

    @property
    def without_hardware(self) -> list[Gated]:
        return [each for each in self.wheels if each.evidence != "hardware"]

    def require_fit_for(self, index: Index, allow_no_hardware: bool) -> None:
        """What a real index asks beyond the gates."""
        self.source.require_releasable()
        if self.without_hardware and not allow_no_hardware:
            names = ", ".join(f"{e.wheel.label} ({e.evidence})" for e in self.without_hardware)
            raise ReleaseError(
                f"these wheels have no evidence from hardware: {names}. Gate them with --hardware, "
                "leave them out by naming the others, or pass --allow-no-hardware."
            )
        for each in self.wheels:
            name = each.wheel.path.name
            if each.reports["audit"]["commit"] != self.source.commit:
                raise ReleaseError(f"{name} was not built from this commit; build it again")
            previous = previous_on(index, each.wheel) if each.evidence == "hardware" else None
            # By its bytes, because a folder given to --previous can hold another build.
            timed_against = each.reports.get("regression", {}).get("previous_sha256")
            if previous and timed_against != index.sha256(previous):
                raise ReleaseError(
                    f"{name} was not timed against {previous.filename} as the index holds it, "
                    "which is the previous release. Gate it again, naming that index."
                )


def _attest(path: Path) -> Path:
    attestation = path.with_name(f"{path.name}.publish.attestation")
    attestation.unlink(missing_ok=True)
    run(sys.executable, "-m", "pypi_attestations", "sign", path, env=credentials())
    return attestation


def upload(files: Sequence[Path], index: Index, attest: bool = False) -> None:
    """Upload, in order, what the index lacks. A conflict is found before anything is sent."""
    missing = index.missing(files)
    attestations = {path: _attest(path) for path in missing if attest}
    for path in files:
        if path in missing:
            index.upload(path, attestations.get(path))
        print(f"  {'uploaded' if path in missing else 'already there':<15}{path.name}", flush=True)
