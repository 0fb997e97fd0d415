"""The stages of a release, in order."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..build.builders import Builder, build_plain, unpack
from ..build.images import UnavailableError
from ..build.source import Source
from ..build.wheel import Wheel, built_wheels
from ..gates.clean_room import clean_room
from ..gates.evidence import installs_anywhere, passed_report
from ..gates.report import sha256
from ..previous_release import COMMIT, source_of
from ..publish.attachments import NOTES, attached_files, published_files, write_attachments
from ..publish.github import announce
from ..publish.index import Index
from ..publish.install_back import rehearse, verify
from ..publish.upload import Release, upload
from ..steps import ReleaseError, stage, warn
from ..toolchains import ToolchainError
from ..variants import Variant, all_machines, all_variants, this_machine, variant_named
from . import gating
from .building import build


@dataclass(frozen=True)
class Pipeline:
    source: Source
    dist: Path

    @property
    def sdist(self) -> Path:
        return self.dist / self.source.sdist_name

    def built(self, variants: Sequence[Variant]) -> list[Wheel]:
        return built_wheels(self.dist, self.source.version, variants, [this_machine().name])

    @property
    def core(self) -> Wheel:
        return self.built([variant_named("cpu")])[0]

    def wheels(self, variants: Sequence[Variant], builder: Builder, twice: bool) -> list[Wheel]:
        """Build the named variants, or else all that this machine can."""
        with stage("Build the sdist"):
            self.source.build_sdist(self.dist)
        built = []
        failed: dict[str, str] = {}
        left_out: dict[str, str] = {}
        here = builder.machine.name
        for variant in variants or all_variants().values():
            try:
                built.append(build(builder, variant, self.sdist, self.source, twice))
            except UnavailableError as error:
                (failed if variants else left_out)[f"{variant.name} {here}"] = str(error)
            except (ReleaseError, ToolchainError) as error:
                failed[f"{variant.name} {here}"] = str(error)
                # At once, because the other variants take minutes.
                print(f"{variant.name} {here} did not build: {error}", flush=True)
        if not variants:
            for machine in all_machines().keys() - {here}:
                reason = f"needs an {machine} machine"
                left_out |= {f"{name} {machine}": reason for name in all_variants()}
        for wheel in built:
            print(f"built      {wheel.label:<16}{wheel.path}")
        for label, reason in left_out.items():
            print(f"not built  {label:<16}{reason}")
        if failed or not built:
            reasons = (f"{label} did not build: {reason}" for label, reason in failed.items())
            raise ReleaseError("\n".join(reasons) or "this machine can build no variant")
        return built

    def _write_attachments(self, release: Release, waived: bool) -> None:
        with stage("Write the manifest, SBOM, notes and report"):
            for path in write_attachments(release, waived):
                print(f"  {path}")
        for each in release.wheels:
            print(f"  {each.wheel.label:<16}evidence: {each.evidence}")
        for text in release.warnings:
            warn(text)

    def rehearse(self, wheels: Sequence[Wheel]) -> None:
        release, core = Release.of(self.source, self.sdist, wheels), self.core
        if core not in wheels:
            raise ReleaseError(f"the wheels leave out {core.label}, which this machine installs")
        installed = [w for w in wheels if w.machine == core.machine and installs_anywhere(w)]
        with clean_room() as room:
            room.install(core.path)
            rehearse(room, release.files, installed)
        self._write_attachments(release, waived=False)

    def publish(
        self,
        wheels: Sequence[Wheel],
        index: Index,
        allow_no_hardware: bool,
        attest: bool,
        dry_run: bool = False,
    ) -> None:
        release = Release.of(self.source, self.sdist, wheels)
        release.require_fit_for(index, allow_no_hardware, tagged=not dry_run)
        self._write_attachments(release, waived=allow_no_hardware)
        with stage(f"Publish to {index.upload_url}"):
            upload(release.files, index, attest, dry_run)

    def verify(self, index: Index) -> None:
        files = published_files(self.dist, self.source.version)
        here = self.built([])
        installed = [wheel for wheel in here if wheel.path in files and installs_anywhere(wheel)]
        if self.core not in installed:
            raise ReleaseError(f"the release has no core wheel for {this_machine().name}")
        verify(files, installed, index)

    def announce(self) -> None:
        files = (*published_files(self.dist, self.source.version), *attached_files(self.dist))
        with stage(f"Make the GitHub release {self.source.tag}"):
            announce(self.source, files, self.dist / NOTES)

    def core_for_this_machine(self) -> None:
        """The short release: the system's compiler, the three main gates and the embedded index."""
        cpu, previous = variant_named("cpu"), None
        try:
            source_of(COMMIT)
            previous = COMMIT
        except ValueError as error:
            # This wheel goes to no real index.
            warn(f"Nothing is timed against the previous release: {error}")
        with stage("Build the sdist, and from it the wheel"):
            self.source.build_sdist(self.dist)
            with tempfile.TemporaryDirectory(dir=self.dist) as scratch:
                project = unpack(self.sdist, cpu, Path(scratch))
                path = build_plain(project, {"SOURCE_DATE_EPOCH": str(self.source.epoch)})
                path = path.replace(self.dist / path.name)
        wheel = Wheel(path, cpu, self.source.version, this_machine().name)
        with clean_room() as room:
            with stage("Install it, with torch, in a clean environment"):
                room.install(wheel.path)
            gating.gate_on_hardware(room, wheel, previous)
            rehearse(room, [wheel.path, self.sdist], [wheel])
        print_summary(wheel)


def print_summary(core: Wheel) -> None:
    accuracy, speed = (passed_report(core, gate) for gate in ("accuracy", "speed"))
    best = next(iter(speed["evidence"]))
    cases = len({result["case"] for result in accuracy["results"]})
    print("\nBuilt, gated, published and installed back.")
    print(f"  accuracy  {cases} cases passed on {', '.join(accuracy['evidence'])}")
    print(f"  speed     on {best} with {speed['threads']} threads, against plain torch:")
    for result in speed["results"]:
        if result["target"] == best:
            print("    {workload:<26}{milliseconds:8.2f} ms{speedup:7.1f}x".format(**result))
    if overheads := [call["times_add"] for call in speed.get("calls", ())]:
        print(f"  calls     {min(overheads):.1f} to {max(overheads):.1f} times a tiny torch.add")
    regression = passed_report(core, "regression")
    if ratios := [each["ratio"] for each in regression["results"] if each["kind"] != "threads"]:
        print(f"  time      {min(ratios):.2f} to {max(ratios):.2f} of {regression['previous']}'s")
    print(f"  wheel     {core.path}\n  sha256    {sha256(core.path)}")
    print(f"  reports   {core.report('speed').parent}")
