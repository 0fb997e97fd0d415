"""The arguments of the release sessions."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..build.builders import Builder, DockerBuilder, HostBuilder, buildable
from ..build.source import NO_ADDRESS, Source
from ..build.wheel import built_wheels
from ..previous_release import COMMIT
from ..publish.extras import extras_to_drop
from ..publish.github import fetch_history
from ..publish.index import Index
from ..publish.preflight import Plan, preflight
from ..steps import ReleaseError
from ..toolchains import ToolchainError
from ..variants import Variant, all_machines, all_variants, this_machine, variant_named
from .baseline import Previous, merge_base
from .cann_rehearsal import rehearse_cann
from .gating import gate, gate_on_simulator, gate_under_qemu
from .pipeline import Pipeline, print_summary


def _parser(session: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"ci/nox -s {session} --", allow_abbrev=False)
    add = parser.add_argument
    if session in ("announce", "history", "cann_rehearsal"):
        return parser
    if session != "verify":
        add("variants", nargs="*", metavar="VARIANT", help=", ".join(all_variants()))
    if session == "release":
        add("--all", action="store_true", help="every variant that this machine can build")
    if session in ("wheels", "release"):
        how = parser.add_mutually_exclusive_group().add_argument
        how("--host", action="store_true", help="build without Docker")
        how(
            "--base",
            action="append",
            default=[],
            metavar="[VARIANT=]IMAGE",
            help="another base image; `packages` makes one from conda-forge",
        )
    if session == "wheels":
        add("--twice", action="store_true", help="build again, and require the same bytes")
        add("--drop-extras", default="", metavar="A,B", help="give the core no extra for these")
    if session in ("wheels", "gate"):
        add("--machine", choices=all_machines(), help="cross-build its core, and gate it in qemu")
    if session == "gate":
        add("--simulator", action="store_true", help="run CANN plugins on CANN's simulator")
        add("--base", action="append", default=[], metavar="VARIANT=IMAGE", help="in this image")
    if session in ("gate", "release"):
        add("--hardware", action="store_true", help="gate plugins on this machine's device")
        which = parser.add_mutually_exclusive_group().add_argument
        which("--previous", type=Path, metavar="FOLDER", help="the previous release's wheels")
        which("--against", metavar="BRANCH", help="time against the merge base with it instead")
    if session != "wheels":
        needed = session in ("preflight", "verify")
        where = parser.add_mutually_exclusive_group(required=needed).add_argument
        where("--repository", metavar="NAME", help="a real index: pypi, testpypi or from ~/.pypirc")
        where("--repository-url", metavar="URL", help="a real index, by its upload URL")
        add("--index-url", metavar="URL", help="its simple API, if not at the usual place")
    if session in ("preflight", "publish", "release"):
        add("--allow-no-hardware", action="store_true", help="send it wheels that no device ran")
        add("--attest", action="store_true", help="send it attestations, from GitHub Actions")
    if session in ("preflight", "publish"):
        add("--dry-run", action="store_true", help="need no tag, and upload nothing")
        add(
            "--machine",
            action="append",
            default=[],
            choices=all_machines(),
            dest="machines",
            help="only this machine's wheels",
        )
    if session == "preflight":
        add("--hardware-runners", default="", metavar="LABELS", help="such as cu13-x86_64")
    return parser


def _bases(options: argparse.Namespace) -> dict[str, str]:
    bases = {}
    for argument in options.base:
        name, _, image = argument.rpartition("=")
        variant = variant_named(name or "cpu")
        if variant.is_plugin and not variant.image:
            raise ValueError(f"{name} is built on cpu's image; give --base without `{name}=`")
        if not image or image.startswith("-"):
            raise ValueError(f"--base is {argument!r}, expected an image")
        bases[variant.name] = image
    return bases


def _builder(options: argparse.Namespace) -> Builder:
    return HostBuilder() if options.host else DockerBuilder(_bases(options))


def _without_extras(pipeline: Pipeline, names: Sequence[str]) -> Pipeline:
    dropped = tuple(variant_named(name).name for name in names)
    return replace(pipeline, source=replace(pipeline.source, dropped_extras=dropped))


def _wheels(pipeline: Pipeline, variants: list[Variant], options: argparse.Namespace) -> None:
    pipeline = _without_extras(pipeline, options.drop_extras.replace(",", " ").split())
    if options.machine in (None, this_machine().name):
        pipeline.wheels(variants, _builder(options), options.twice)
    elif options.base:
        raise ValueError("another --machine's wheel is built without Docker; leave out --base")
    else:
        builder = HostBuilder(all_machines()[options.machine])
        pipeline.wheels(variants or [variant_named("cpu")], builder, options.twice)


def _gate(pipeline: Pipeline, variants: list[Variant], options: argparse.Namespace) -> None:
    if options.base and not options.simulator:
        raise ValueError("--base needs --simulator")
    if options.machine not in (None, this_machine().name):
        if options.hardware or options.simulator or any(each.is_plugin for each in variants):
            raise ValueError(
                f"qemu runs only the core; the rest needs an {options.machine} machine"
            )
        cpu = [variant_named("cpu")]
        gate_under_qemu(
            *built_wheels(pipeline.dist, pipeline.source.version, cpu, [options.machine])
        )
    elif options.simulator:
        if options.hardware or {each.backend for each in variants} != {"ascend"}:
            raise ValueError("with --simulator, name only CANN variants, and give no --hardware")
        gate_on_simulator(pipeline.core, pipeline.built(variants), _bases(options))
    else:
        gate(pipeline.core, pipeline.built(variants), options.hardware, _previous(options))


def _index(options: argparse.Namespace) -> Index | None:
    if options.repository is not None:
        return Index.named(options.repository, options.index_url)
    if options.repository_url is not None:
        return Index.at(options.repository_url, options.index_url)
    for name in ("index_url", "attest", "dry_run"):
        if getattr(options, name, None):
            raise ValueError(f"--{name.replace('_', '-')} needs --repository or --repository-url")
    return None


def _previous(options: argparse.Namespace) -> Previous:
    folder: Path | None = options.previous
    if folder and not any(folder.glob("*.whl")):
        raise ValueError(f"--previous is {folder}, expected a folder of wheels")
    if options.against:
        return merge_base(options.against)
    return folder.resolve() if folder else _index(options) or COMMIT


def _with_core(variants: Sequence[Variant]) -> list[Variant]:
    return list(dict.fromkeys([variant_named("cpu"), *variants])) if variants else []


def _release(pipeline: Pipeline, variants: list[Variant], options: argparse.Namespace) -> None:
    if options.all and variants:
        raise ValueError("give --all or name variants, not both")
    index, previous, builder = _index(options), _previous(options), _builder(options)
    if not options.all and not variants:
        # The core alone. A real index takes only a manylinux wheel.
        variants, builder = [variant_named("cpu")], builder if options.base else HostBuilder()
    if index:
        pipeline.source.require_releasable()
        if index.is_pypi and not pipeline.source.links:
            raise ReleaseError(NO_ADDRESS)
        variants = variants or buildable(builder)
        dropped = extras_to_drop(index, pipeline.source.version, variants)
        pipeline = _without_extras(pipeline, dropped)
    wheels = pipeline.wheels(_with_core(variants), builder, twice=True)
    if wheels[0].variant.is_plugin:
        raise ReleaseError("this machine cannot build the core wheel")
    gate(pipeline.core, wheels, options.hardware, previous)
    pipeline.rehearse(wheels)
    if index:
        pipeline.publish(wheels, index, options.allow_no_hardware, options.attest)
    print_summary(wheels[0])


def _preflight(source: Source, variants: list[Variant], options: argparse.Namespace) -> None:
    index = _index(options)
    assert index
    plan = Plan(
        source,
        index,
        _with_core(variants) or list(all_variants().values()),
        [each for name, each in all_machines().items() if name in (options.machines or [name])],
        options.hardware_runners.replace(",", " ").split(),
        options.allow_no_hardware,
        options.attest,
        options.dry_run,
    )
    preflight(plan)


def _publish(pipeline: Pipeline, variants: list[Variant], options: argparse.Namespace) -> None:
    machines = list(dict.fromkeys(options.machines))
    wheels = built_wheels(pipeline.dist, pipeline.source.version, _with_core(variants), machines)
    if index := _index(options):
        pipeline.publish(wheels, index, options.allow_no_hardware, options.attest, options.dry_run)
    else:
        pipeline.rehearse(wheels)


def run_session(pipeline: Pipeline, session: str, arguments: Sequence[str]) -> None:
    options = _parser(session).parse_intermixed_args(arguments)
    variants = [variant_named(name) for name in dict.fromkeys(vars(options).get("variants", ()))]
    if session == "wheels":
        _wheels(pipeline, variants, options)
    elif session == "gate":
        _gate(pipeline, variants, options)
    elif session == "preflight":
        _preflight(pipeline.source, variants, options)
    elif session == "publish":
        _publish(pipeline, variants, options)
    elif session == "verify":
        index = _index(options)
        assert index
        pipeline.verify(index)
    elif session == "announce":
        pipeline.announce()
    elif session == "history":
        fetch_history(pipeline.dist)
    elif session == "cann_rehearsal":
        rehearse_cann(pipeline.source)
    elif arguments:
        _release(pipeline, variants, options)
    else:
        pipeline.core_for_this_machine()


def main(session: str, *arguments: str) -> int:
    try:
        source = Source.read()
        run_session(Pipeline(source, source.root / "dist"), session, arguments)
    except (ReleaseError, ToolchainError, ValueError) as error:
        sys.stdout.flush()
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
