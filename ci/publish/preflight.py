"""What would stop a release at its end, found before anything is built."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from ..build.source import NO_ADDRESS, Source
from ..build.wheel import Wheel
from ..steps import ReleaseError, warn
from ..variant_tables import jobs
from ..variants import Machine, Variant, this_machine
from .extras import extras_to_drop
from .index import Index
from .upload import NEW_PROJECTS_A_DAY, machines_left_out


@dataclass(frozen=True)
class Plan:
    """What `publish` will be asked to do."""

    source: Source
    index: Index
    variants: Sequence[Variant]
    machines: Sequence[Machine]
    #: The wheels that have a runner with their device, as cu13-x86_64.
    on_hardware: Sequence[str]
    allow_no_hardware: bool
    attest: bool
    dry_run: bool

    @property
    def wheels(self) -> dict[str, Wheel]:
        return {
            f"{variant.name}-{machine.name}": Wheel.named(
                Path(), variant, self.source.version, machine.name
            )
            for variant in self.variants
            for machine in self.machines
        }


def _faults_of_the_source(plan: Plan) -> Iterator[str]:
    yield from plan.source.faults(tagged=not plan.dry_run)
    if not plan.source.links:
        yield NO_ADDRESS


def _faults_of_the_settings(plan: Plan) -> Iterator[str]:
    try:
        hosted = jobs(plan.on_hardware, list(plan.wheels))["hosted"]
    except ValueError as error:
        yield f"HARDWARE_RUNNERS is wrong: {error}"
        return
    plugins = [f"{job['variant']}-{job['machine']}" for job in hosted if job["variant"] != "cpu"]
    if plugins and not plan.allow_no_hardware:
        yield (
            f"no device would run {', '.join(plugins)}. Set PUBLISH_OPTIONS to `cpu` for the core "
            "alone, add --allow-no-hardware to it, or list runners in HARDWARE_RUNNERS"
        )
    if this_machine() not in plan.machines:
        yield f"--machine leaves out {this_machine().name}, on which the release is rehearsed"


def _faults_on_pypi(plan: Plan, new: Sequence[str]) -> Iterator[str]:
    if Version(plan.source.version).local:
        yield f"PyPI takes no version with a `+`, such as {plan.source.version}"
    names = f"{len(new)} projects are new: {', '.join(new)}"
    if len(new) > NEW_PROJECTS_A_DAY:
        yield (
            f"{names}. PyPI takes {NEW_PROJECTS_A_DAY} a day from an account. Name fewer variants "
            "in PUBLISH_OPTIONS, and add the others with the next version"
        )
    if len(new) > 1 and plan.attest:
        yield (
            f"{names}. Trusted publishing makes one at a time, because a workflow can have one "
            "pending publisher. Name fewer variants, or set the repository's secret PYPI_TOKEN"
        )


def _warnings(plan: Plan) -> Iterator[str]:
    yield from machines_left_out(plan.wheels.values())
    held = {name for variant in plan.variants for name in plan.index.listing(variant.project)}
    if again := [wheel.path.name for wheel in plan.wheels.values() if wheel.path.name in held]:
        yield (
            f"The index already has {', '.join(again)}. Unless this run finishes that release, "
            "raise the version."
        )


def preflight(plan: Plan) -> None:
    """Raises with every fault, so that one more attempt is enough."""
    faults = [*_faults_of_the_source(plan), *_faults_of_the_settings(plan)]
    try:
        new = [variant.project for variant in plan.variants if not plan.index.has(variant.project)]
        faults += _faults_on_pypi(plan, new) if plan.index.is_pypi else ()
        dropped = ",".join(extras_to_drop(plan.index, plan.source.version, plan.variants))
        for text in _warnings(plan):
            warn(text)
    except ReleaseError as error:
        faults.append(str(error))
    if faults:
        raise ReleaseError("\n- ".join(["this release would not be published:", *faults]))
    print(f"{plan.source.tag} can go to {plan.index.upload_url} as: {', '.join(plan.wheels)}")
    if dropped:
        print(f"The other plugins are not released there, so build with --drop-extras={dropped}")
    if outputs := os.environ.get("GITHUB_OUTPUT"):
        runners = [{"machine": each.name, "runner": each.runner} for each in plan.machines]
        with Path(outputs).open("a", encoding="utf-8") as file:
            file.write(f"wheels={' '.join(plan.wheels)}\nmachines={json.dumps(runners)}\n")
            file.write(f"drop-extras={dropped}\n")
