"""Deciding whether gated wheels may go to an index, and sending them there."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..build.source import NO_ADDRESS, Source
from ..build.wheel import Wheel
from ..gates.evidence import Gated, gated
from ..gates.report import sha256
from ..steps import ReleaseError, credentials, run
from ..variants import all_machines
from .extras import require_owned_extras
from .index import Index, project_of
from .previous import previous_on

#: What PyPI takes from one account in 24 hours.
NEW_PROJECTS_A_DAY = 4


def machines_left_out(wheels: Iterable[Wheel]) -> Iterator[str]:
    """A sentence for each machine of the matrix that lacks some of these wheels' variants."""
    built = [(wheel.variant, wheel.machine) for wheel in wheels]
    for machine in all_machines():
        if lacking := {
            variant.name: variant for variant, _ in built if (variant, machine) not in built
        }:
            outcome = "compile the sdist" if "cpu" in lacking else "take an earlier plugin"
            yield (
                f"This release has no {machine} wheel of {', '.join(lacking)}. "
                f"There, pip will {outcome} or fail."
            )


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
        """Plugins first, so that their names are ours before the core's extras point at them. The
        sdist last, because pip would compile one that came before the core."""
        ordered = sorted(self.wheels, key=lambda each: not each.wheel.variant.is_plugin)
        return [*(each.wheel.path for each in ordered), self.sdist]

    @property
    def without_hardware(self) -> list[Gated]:
        return [each for each in self.wheels if each.evidence != "hardware"]

    @property
    def warnings(self) -> list[str]:
        return list(machines_left_out(each.wheel for each in self.wheels))

    def require_fit_for(self, index: Index, allow_no_hardware: bool, tagged: bool = True) -> None:
        """What a real index asks beyond the gates."""
        if names := ", ".join(e.wheel.label for e in self.wheels if e.wheel.is_from_fake()):
            raise ReleaseError(f"a fake compiler built {names}, which no real index may get")
        self.source.require_releasable(tagged)
        require_owned_extras(index, [each.wheel for each in self.wheels])
        if index.is_pypi and not self.wheels[0].wheel.metadata().get_all("Project-URL"):
            raise ReleaseError(f"{NO_ADDRESS}. Then build the wheels again")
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


def upload(
    files: Sequence[Path], index: Index, attest: bool = False, dry_run: bool = False
) -> None:
    """Upload what the index lacks, in order. A conflict is found before anything is sent."""
    missing = index.missing(files)
    new = {project for project in set(map(project_of, missing)) if not index.has(project)}
    attestations = {path: _attest(path) for path in missing if attest and not dry_run}
    for path in files:
        outcome = (
            "already there" if path not in missing else "would upload" if dry_run else "uploaded"
        )
        if path in missing and not dry_run:
            try:
                index.upload(path, attestations.get(path))
            except ReleaseError as error:
                advice = "Publish again to send the rest."
                if index.is_pypi and project_of(path) in new:
                    advice += (
                        f" PyPI takes {NEW_PROJECTS_A_DAY} new projects a day from an account."
                    )
                raise ReleaseError(f"{error}\n{advice}") from None
        print(f"  {outcome:<15}{path.name}", flush=True)
